"""What a call's buffers, kernels and grids depend on, and the first two of those."""

import functools
import math
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from student_ext.backends import interface
from student_ext.backends.interface import Spec
from student_ext.loss.options import REDUCTIONS
from student_ext.triton_kernels import close, problem
from student_ext.triton_kernels.arena import Layout
from student_ext.triton_kernels.elementary import Q16, Q32, Q64
from student_ext.triton_kernels.problem import Config

GRAIN, HEAD, SPARE = int(problem.GRAIN), int(problem.HEAD), int(problem.SPARE)
CLASS_BLOCK = int(problem.CLASS_BLOCK)
_DOF_RULES = {
    interface.DOF_ITSELF: "itself",
    interface.DOF_SQUARE: "square",
    interface.DOF_ABS: "abs",
}
_WHOLE_BLOCK = 2048  # entries in a block of whole rows
_once = functools.cache(Config)


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


class Signature(NamedTuple):
    """No real option is part of it, so a schedule plans nothing anew. Sizes may be symbolic."""

    batch: int
    dim: int
    classes: int
    given: int
    target: str
    features: torch.dtype
    means: torch.dtype
    dense: torch.dtype | None
    wide: torch.dtype
    device: torch.device
    smooths: bool
    # Spec's integers.
    term: int
    link: int
    dof_rule: int
    reduction: int
    ignore_index: int
    half: int
    keep: int
    workspace: int
    centred: int

    @property
    def weighs(self) -> bool:
        regular = self.term not in (interface.CONFIDENCE, interface.RANK)
        return self.target == "dense" or self.smooths or not regular

    @property
    def draws(self) -> bool:
        return self.term == interface.JNPL and self.link != interface.TEMPERED

    @property
    def slots(self) -> int:
        return self.given + (1 if self.draws else 0)  # torch 2.11 cannot add a symbolic bool

    @property
    def fit(self) -> tuple[float, ...]:
        if self.link != interface.BOUNDED:
            return ()
        # Weight in the rest can cancel most of p, and would leave the cubic's error behind.
        return Q64 if self.wide == torch.float64 else Q16 if self.half and not self.weighs else Q32

    @property
    def moments(self) -> int:
        return len(self.fit) or 1

    @property
    def record(self) -> int:
        return int(problem.ROW_FIELDS) + int(problem.SLOT_FIELDS) * self.slots + self.moments + 1

    @property
    def pitch(self) -> int:
        return round_up(self.dim, 8)

    @property
    def operand(self) -> torch.dtype:
        return torch.float16 if self.half else self.wide

    @property
    def kept(self) -> Any:
        """How many gaps are kept: all, if they fit a quarter of the workspace, or none."""
        if self.term == interface.RANK or not (self.keep or self.weighs):
            return 0
        gaps = self.batch * round_up(self.classes, GRAIN)
        room = self.workspace // (4 * self.operand.itemsize)
        return gaps * torch.sym_min(room // torch.sym_max(gaps, 1), 1)

    def state(self) -> Layout:
        """Problem's buffers."""
        block = int(problem.CLASS_FIELDS) * CLASS_BLOCK + int(problem.BLOCK_FIELDS)
        return Layout.of(
            ((self.batch + SPARE) * self.record, self.wide),
            (HEAD + 2 * self.batch * self.slots, torch.int32),
            (HEAD + ceil_div(self.classes, CLASS_BLOCK) * block, self.wide),
            (3 * ceil_div(self.batch, int(close.ROWS)), self.wide),
            ((self.batch + SPARE) * self.pitch, self.operand),
            ((self.classes + SPARE) * self.pitch, self.operand),
            (self.kept, self.operand),
        )


def sign(inputs: Any, integers: tuple[Any, ...], smooths: bool) -> Signature:
    """`inputs` are Inputs, of tensors or of their outlines, and `integers` are Spec's."""
    features, means, dof, labels, weights, *_ = inputs
    if weights is None or integers[0] == interface.BEST:
        given, target, dense = 1, "plain", None
    elif labels is None:
        given, target, dense = 1, "dense", weights.dtype
    else:
        given, target, dense = labels.shape[1], "mixed", None
    sizes = (*features.shape, means.shape[0], given, target)
    kinds = (features.dtype, means.dtype, dense, dof.dtype, dof.device, smooths)
    return Signature._make(sizes + kinds + integers)


def configure(s: Signature, sharded: bool) -> Config:
    double = s.wide == torch.float64
    # A dense target's rows are read in the same blocks, so those must not be narrow.
    columns = min(max(1 << (s.dim - 1).bit_length(), 64), _WHOLE_BLOCK)
    constants = {name: value for name, value in vars(problem).items() if name.isupper()}
    return _once(
        term=interface.TERMS[s.term],
        bounded=s.link == interface.BOUNDED,
        tempered=s.link == interface.TEMPERED,
        draws=s.draws,
        dof_rule=_DOF_RULES[s.dof_rule],
        reduction=REDUCTIONS[s.reduction],
        target=s.target,
        weighs=s.weighs,
        sharded=sharded,
        centred=bool(s.centred),
        half=bool(s.half),
        lean=bool(s.half) and not s.weighs,
        wide=tl.float64 if double else tl.float32,
        precision="ieee" if double else "tf32x3",
        dim=s.dim,
        pitch=s.pitch,
        delta=math.log(s.dim) / 2,
        q=s.fit,
        moments=s.moments,
        given=s.given,
        slots=s.slots,
        slot_block=1 << (s.slots - 1).bit_length(),
        record=s.record,
        whole_rows=_WHOLE_BLOCK // columns,
        whole_columns=columns,
        constants=zlib.crc32(repr(constants).encode()),
    )


@functools.lru_cache(256)
def numbers(spec: Spec, total: int, double: bool) -> tuple[Any]:
    """Problem's last field. Triton passes a float as fp32; three of those hold an fp64's bits."""
    values = tuple(map(float, (*spec[interface.INTEGERS :], total)))
    if not double:
        return ((values,),)
    pieces, rest = [], np.array(values)
    for _ in range(3):
        piece = rest.astype(np.float32)
        pieces.append(tuple(piece.tolist()))
        rest = rest - piece
    return (tuple(pieces),)
