"""What a call's kernels and buffers depend on. Inputs of one outline are planned once.

A call takes one of three routes. The first two are for the tempered form in half precision, when
the loss depends on the labels' probabilities alone; math/pushes.py has their algebra.

    "flash"     Up to 256 dimensions. Nothing of size B x K is stored.
    "stored"    The pushes are stored, and the backward pass is two products on them.
    "general"   The backward pass evaluates the density again.
"""

import functools
import math
import zlib
from collections.abc import Hashable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import driver

from student_ext.backends import interface
from student_ext.backends.interface import INTEGERS, Spec
from student_ext.loss.options import REDUCTIONS
from student_ext.triton_kernels import arguments, problem, tuning
from student_ext.triton_kernels.launch import UNFUSED, ceil_div, round_up
from student_ext.triton_kernels.math.elementary import Q16, Q32, Q64
from student_ext.triton_kernels.problem import Config
from student_ext.triton_kernels.tuning import Blocking

GRAIN, HEAD, SPARE = int(problem.GRAIN), int(problem.HEAD), int(problem.SPARE)
CLASS_BLOCK = int(problem.CLASS_BLOCK)
WIDEST_FLASH = 256  # a program holds whole rows of a gradient in its registers
_WHOLE_BLOCK = 2048  # entries in a block of whole rows
_MOST = 2**31 - 1024  # classes, slots and places inside one tile have 32 bits; offsets have 64
_MOST_FLASH_PARTS = 128  # the last launch adds them up one after another
_once = functools.cache(Config)


class Plan:
    """No real option is part of it, so a schedule plans nothing anew.

    For `allocate` the sizes may be symbolic, so nothing on its way branches on the batch.
    """

    def __init__(
        self, outlines: tuple[Any, ...], spec: Spec, shard: tuple[int, int] | None = None
    ) -> None:
        """`outlines` are those of Inputs, and `shard` is its offset and total."""
        features, means, (_, self.wide, self.device), labels, weights, *_ = outlines
        (self.batch, self.dim), self.classes = features[0], means[0][0]
        self.spec, self.sharded, self.chip = spec, shard is not None, tuning.chip_of(self.device)
        self.offset: int = shard[0] if shard else 0
        self.total: int = shard[1] if shard else self.classes
        self.pitch, self.operand = round_up(self.dim, 8), torch.float16 if spec.half else self.wide

        self.target, self.given = "plain", 1
        if labels is None:
            self.target = "dense"
        elif weights is not None and spec.term != interface.BEST:
            self.target, self.given = "mixed", labels[0][1]
        jnpl, tempered = spec.term == interface.JNPL, spec.link == interface.TEMPERED
        self.draws = bool(jnpl and not tempered)
        self.slots = self.given + self.draws
        on_all = spec.term in (interface.CONFIDENCE, interface.RANK)
        self.weighs = bool(self.target == "dense" or spec.smoothing > 0 or on_all)
        self.route = "general"
        if spec.half and tempered and not (self.weighs or jnpl):
            self.route = "flash" if self.dim <= WIDEST_FLASH else "stored"

        self.q: tuple[float, ...] = ()
        if spec.link == interface.BOUNDED:
            # Weight in the rest can cancel most of p, and would leave the cubic's error behind.
            rough = spec.half and not self.weighs
            self.q = Q64 if self.wide == torch.float64 else Q16 if rough else Q32
        self.moments = len(self.q) or 1
        slot_fields = int(problem.SLOT_FIELDS) * self.slots
        self.record = int(problem.ROW_FIELDS) + slot_fields + self.moments + 1
        self.kept, self._compiled = self._kept(), dict[Any, Any]()

    def launch(
        self, kernel: Any, programs: int, blocking: Blocking | None, *given: Any, **options: Any
    ) -> None:
        """A kernel's arguments end with the sizes, the Config and, if it has one, its blocking.

        Triton's dispatch would outlast a small head, so each kernel is looked up only once. No
        integer is specialised, and the plan settles all else that Triton specialises on.
        """
        given += (self.batch, self.classes, self.offset, self.config)
        given += (blocking,) if blocking else ()
        if compiled := self._compiled.get(kernel.fn):
            stream = driver.active.get_current_stream(self.device.index)
            code = (compiled.function, compiled.packed_metadata, None, None, None)  # with no hooks
            compiled.run(programs, 1, 1, stream, *code, *given)
        else:
            options |= blocking.options() if blocking else UNFUSED
            self._compiled[kernel.fn] = kernel[(programs,)](*given, **options)

    @functools.cached_property
    def buffers(self) -> dict[str, tuple[tuple[Any, ...], torch.dtype]]:
        """The shape and dtype of the loss, and of the last fields of Problem, which are saved."""
        per_block = int(problem.CLASS_FIELDS) * CLASS_BLOCK + int(problem.BLOCK_FIELDS)
        per_row = (self.batch + SPARE + self.kept // self.pitch) if self.route == "flash" else 0
        terms = HEAD + ceil_div(self.classes, CLASS_BLOCK) * per_block + per_row
        kept = {"flash": self.wide, "stored": torch.bfloat16, "general": self.operand}[self.route]
        return {
            "loss": (() if self.spec.reduction else (self.batch,), self.wide),
            # In bytes, since it holds integers too.
            "record": ((self.batch + SPARE, self.record * self.wide.itemsize), torch.uint8),
            "index": ((HEAD + 2 * self.batch * self.slots,), torch.int32),
            "terms": ((terms,), self.wide),
            "unit_features": ((self.batch + SPARE, self.pitch), self.operand),
            "unit_means": ((self.classes + SPARE, self.pitch), self.operand),
            "kept": ((self.kept,), kept),
        }

    def _kept(self) -> Any:
        """How many entries Problem.kept has. A B x K matrix is kept whole or not at all.

        Pushes may take three quarters of the workspace. Gaps take one, since G comes on top.
        """
        if self.spec.term == interface.RANK or not (self.spec.keep or self.weighs):
            return 0
        if self.route == "flash":
            return self.flash_parts * self.batch * self.pitch
        grain, quarters = (SPARE, 3) if self.route == "stored" else (GRAIN, 1)
        entries = self.batch * round_up(self.classes, grain)
        room = self.spec.workspace * quarters // (4 * self.operand.itemsize)
        return entries * torch.sym_min(room // torch.sym_max(entries, 1), 1)

    @functools.cached_property
    def flash_parts(self) -> Any:
        """Into how many parts `flash_rows` cuts the classes. Their sums get half the workspace."""
        blocking, batch = self.blocking("flash_rows"), torch.sym_max(self.batch, 1)
        wave = blocking.resident * self.chip.processors // ceil_div(batch, blocking.rows)
        room = self.spec.workspace // (2 * batch * (self.pitch + 8) * self.wide.itemsize)
        most = torch.sym_min(ceil_div(self.classes, blocking.columns), _MOST_FLASH_PARTS)
        return torch.sym_max(torch.sym_min(torch.sym_min(wave, room), most), 1)

    def allocate(self, like: Tensor) -> list[Tensor]:
        return [like.new_empty(shape, dtype=dtype) for shape, dtype in self.buffers.values()]

    def blocking(self, kernel: str) -> Blocking:
        """The setting of the narrowest bucket that the table has for this call."""
        dense = self.target == "dense"
        if self.route == "flash":
            bucket = special = self.chip.flash_bucket(self.dim)
        elif self.spec.half:
            bucket = self.chip.bucket(self.batch, self.classes)
            special = "dense" if dense and bucket != "small" else bucket
        else:
            bucket = "fp64" if self.wide == torch.float64 else "fp32"
            special = f"{bucket}, dense" if dense else bucket
        return tuning.BLOCKINGS.get((kernel, special)) or tuning.BLOCKINGS[kernel, bucket]

    @functools.cached_property
    def config(self) -> Config:
        """The fields that are not listed here are the plan's attributes of the same name."""
        spec, double = self.spec, self.wide == torch.float64
        padded = 1 << (self.dim - 1).bit_length()
        # A dense target's rows are read in the same blocks, so those must not be narrow.
        columns = min(max(padded, 64), _WHOLE_BLOCK)
        constants = {name: value for name, value in vars(problem).items() if name.isupper()}
        shared = vars(self).keys() & Config.__annotations__.keys() - {"wide"}
        return _once(
            **{name: getattr(self, name) for name in sorted(shared)},
            term=interface.TERMS[spec.term],
            bounded=spec.link == interface.BOUNDED,
            tempered=spec.link == interface.TEMPERED,
            dof_rule=spec.dof_rule,
            reduction=REDUCTIONS[spec.reduction],
            centred=bool(spec.centred),
            half=bool(spec.half),
            lean=bool(spec.half) and not self.weighs,
            wide=tl.float64 if double else tl.float32,
            precision="ieee" if double else "tf32x3",
            padded=max(padded, 16),
            delta=math.log(self.dim) / 2,
            slot_block=1 << (self.slots - 1).bit_length(),
            whole_rows=_WHOLE_BLOCK // columns,
            whole_columns=columns,
            constants=zlib.crc32(repr(constants).encode()),
        )


@functools.lru_cache(512)
def planned(
    outlines: tuple[Any, ...],
    integers: tuple[int, ...],
    smooths: bool,
    shard: tuple[int, int] | None,
    variant: Hashable,
) -> Plan:
    """The plan of a checked pass. `integers` are those of its Spec.

    `variant` is all else that picks the compiled kernels, such as the tensors' alignment.
    """
    spec = Spec._make(integers + (0.0,) * (len(Spec._fields) - INTEGERS))
    arguments.check_inputs(outlines, spec, shard is not None)
    plan = Plan(outlines, spec._replace(smoothing=float(smooths)), shard)
    if max(plan.total, plan.batch * plan.slots, plan.pitch * 256) > _MOST:
        raise ValueError(
            f"backend 'triton' takes up to {_MOST} classes and labels and {_MOST // 256} "
            f"dimensions, but has {plan.total}, {plan.batch * plan.slots} and {plan.dim}"
        )
    return plan
