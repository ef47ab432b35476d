"""The sizes of a call's buffers and blocks. Inputs of one outline are planned once."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.runtime import driver

from student_ext.backends.interface import BEST, INTEGERS, RANK, Outlines, Spec
from student_ext.triton_kernels import arguments, problem, tuning
from student_ext.triton_kernels.config import Config
from student_ext.triton_kernels.launch import UNFUSED, ceil_div, round_up
from student_ext.triton_kernels.tuning import Blocking

GRAIN, HEAD, SPARE = int(problem.GRAIN), int(problem.HEAD), int(problem.SPARE)
CLASS_BLOCK = int(problem.CLASS_BLOCK)
_MOST = 2**31 - 1024  # classes, slots and places inside one tile have 32 bits; offsets have 64
_MOST_FLASH_PARTS = 128  # the last launch adds them up one after another


class Plan:
    """For `allocate` the sizes may be symbolic, so nothing on its way branches on the batch."""

    def __init__(self, outlines: Outlines, spec: Spec, shard: tuple[int, int] | None) -> None:
        """`outlines` are those of Inputs, and `shard` is its offset and total."""
        features, means, (_, self.wide, self.device), labels, weights, *_ = outlines
        (self.batch, self.dim), self.classes = features[0], means[0][0]
        self.spec, self.chip = spec, tuning.chip_of(self.device)
        self.offset: int = shard[0] if shard else 0
        self.total: int = shard[1] if shard else self.classes
        self.operand = torch.float16 if spec.half else self.wide
        target, given = "dense" if labels is None else "plain", 1
        if labels is not None and weights is not None and spec.term != BEST:
            target, given = "mixed", labels[0][1]
        double = self.wide == torch.float64
        self.config = c = Config(spec, int(self.dim), target, given, double, shard is not None)
        self.route, self.weighs, self.slots, self.pitch = c.route, c.weighs, c.slots, c.pitch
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
    def numbers(self) -> tuple[Any, ...]:
        """Triton passes a float as fp32, and three of those hold all the bits of an fp64."""
        pieces, rest = [], np.array((*self.spec[INTEGERS:], self.total), dtype=np.float64)
        for _ in range(3 if self.wide == torch.float64 else 1):
            pieces.append(tuple(rest.astype(np.float32).tolist()))
            rest = rest - pieces[-1]
        return tuple(pieces)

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
            "record": ((self.batch + SPARE, self.config.record * self.wide.itemsize), torch.uint8),
            "index": ((HEAD + 2 * self.batch * self.slots,), torch.int32),
            "terms": ((terms,), self.wide),
            "unit_features": ((self.batch + SPARE, self.pitch), self.operand),
            "unit_means": ((self.classes + SPARE, self.pitch), self.operand),
            "kept": ((self.kept,), kept),
        }

    def _kept(self) -> Any:
        """How many entries Problem.kept has. A B x K matrix is kept whole or not at all.

        Pushes get the five sixths of the workspace that the sums leave. Gaps get a quarter, as G
        comes on top.
        """
        if self.spec.term == RANK or not (self.spec.keep or self.weighs):
            return 0
        if self.route == "flash":
            return self.flash_parts * self.batch * self.pitch
        grain, twelfths = (SPARE, 10) if self.route == "stored" else (GRAIN, 3)
        entries = self.batch * round_up(self.classes, grain)
        room = self.spec.workspace * twelfths // (12 * self.operand.itemsize)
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
        dense = self.config.target == "dense"
        if self.route == "flash":
            bucket = special = self.chip.flash_bucket(self.dim)
        elif self.spec.half:
            bucket = self.chip.bucket(self.batch, self.classes)
            special = "dense" if dense and bucket != "small" else bucket
        else:
            bucket = "fp64" if self.wide == torch.float64 else "fp32"
            special = f"{bucket}, dense" if dense else bucket
        return tuning.BLOCKINGS.get((kernel, special)) or tuning.BLOCKINGS[kernel, bucket]


@functools.lru_cache(512)
def planned(outlines: Outlines, spec: Spec, shard: tuple[int, int] | None, *_: Hashable) -> Plan:
    """The last arguments are all else that picks the compiled kernels, such as alignments."""
    arguments.check_inputs(outlines, spec, shard is not None)
    plan = Plan(outlines, spec, shard)
    if max(plan.total, plan.batch * plan.slots, plan.pitch * 256) > _MOST:
        raise ValueError(
            f"backend 'triton' takes up to {_MOST} classes and labels and {_MOST // 256} "
            f"dimensions, but has {plan.total}, {plan.batch * plan.slots} and {plan.dim}"
        )
    return plan
