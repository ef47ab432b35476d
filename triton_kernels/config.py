"""What the kernels are compiled for. They read it as the constant `C`."""

import math
import zlib
from types import SimpleNamespace

import triton.language as tl

from student_ext.backends import interface
from student_ext.loss.options import REDUCTIONS
from student_ext.triton_kernels import problem
from student_ext.triton_kernels.launch import round_up
from student_ext.triton_kernels.math.elementary import Q16, Q32, Q64

WIDEST_FLASH = 256  # a program holds whole rows of a gradient in its registers
_WHOLE_BLOCK = 2048  # entries in a block of whole rows


class Config(SimpleNamespace):
    """Triton tells kernels apart by the text and the hash of all these attributes."""

    def __init__(
        self, spec: interface.Spec, dim: int, target: str, given: int, double: bool, sharded: bool
    ) -> None:
        """`target` is "plain", "mixed" or "dense", and has `given` labels in each row."""
        super().__init__(dim=dim, target=target, given=given, sharded=sharded)
        self.term, self.reduction = interface.TERMS[spec.term], REDUCTIONS[spec.reduction]
        self.dof_rule, self.centred, self.half = spec.dof_rule, bool(spec.centred), bool(spec.half)
        self.bounded = spec.link == interface.BOUNDED
        self.tempered = spec.link == interface.TEMPERED
        self.draws = self.term == "jnpl" and not self.tempered  # its drawn class is the last slot
        # Whether the rest carries weight, which takes the second sweep.
        self.weighs = target == "dense" or spec.smoothing > 0 or self.term in ("confidence", "rank")
        self.lean = self.half and not self.weighs  # tiles with no extreme n take a short epilogue
        self.route = "general"  # backend.py describes the routes
        if self.lean and self.tempered and self.term != "jnpl":
            self.route = "flash" if dim <= WIDEST_FLASH else "stored"

        # The dtype of every sum, and tl.dot's precision for operands of that dtype.
        self.wide, self.precision = (tl.float64, "ieee") if double else (tl.float32, "tf32x3")
        # The fit of exp. Weight in the rest can cancel most of p, and would expose a rough one.
        self.q = () if not self.bounded else Q64 if double else Q16 if self.lean else Q32
        self.moments = len(self.q) or 1  # how many sums of powers of f a row has
        self.delta = math.log(dim) / 2  # L / 2

        self.slots = given + int(self.draws)
        fields = int(problem.ROW_FIELDS) + int(problem.SLOT_FIELDS) * self.slots
        self.record = fields + self.moments + 1  # numbers in a row's record
        self.pitch = round_up(dim, 8)  # of the unit rows
        self.padded = max(1 << (dim - 1).bit_length(), 16)  # D, as a product takes it
        # The block of the kernels that read whole rows. A dense target's rows need a wide one.
        self.whole_columns = min(max(self.padded, 64), _WHOLE_BLOCK)
        self.whole_rows = _WHOLE_BLOCK // self.whole_columns
        # Triton's cache on disk does not see a constant that a kernel reads as `at.NAME`.
        constants = {name: value for name, value in vars(problem).items() if name.isupper()}
        self.constants = zlib.crc32(repr((constants, problem.Numbers._fields)).encode())

    @property
    def slot_block(self) -> int:  # not worked out before it is needed, as `given` may be a symbol
        return 1 << (self.slots - 1).bit_length()

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))
