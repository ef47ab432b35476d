"""From a call's shapes and options to what the kernels are compiled for, and to their grids."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from student_ext.backends import interface
from student_ext.backends.interface import Inputs, Spec
from student_ext.loss import bases
from student_ext.loss.options import REDUCTIONS
from student_ext.triton_kernels import problem
from student_ext.triton_kernels.elementary import Q16, Q32, Q64
from student_ext.triton_kernels.problem import Config, Numbers
from student_ext.triton_kernels.tiles import TILES, Tile

GRAIN = int(problem.GRAIN)
_TERMS = (*(base.__name__ for base in bases.FUSED), "confidence", "rank")
_DOF_RULES = {
    interface.DOF_ITSELF: "itself",
    interface.DOF_SQUARE: "square",
    interface.DOF_ABS: "abs",
}
_RESIDENT = 2  # programs on a processor at a time, which the tiles are sized for
_MOST_SPLITS = 64  # the last launch adds them up one after another
_WHOLE_BLOCK = 2048  # entries in a block of whole rows


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def weighs(inputs: Inputs, spec: Spec) -> bool:
    return inputs.labels is None or spec.smoothing > 0 or spec.term >= interface.CONFIDENCE


def _fit(double: bool, half: int, weighs: bool) -> tuple[float, ...]:
    # Weight in the rest can cancel most of p, and would leave the cubic's error behind.
    return Q64 if double else Q16 if half and not weighs else Q32


class Sizes(NamedTuple):
    """What `allocate` needs as well as the kernels. It takes symbolic shapes."""

    given: int
    slots: int
    powers: int
    record: int
    pitch: int

    @staticmethod
    def of(inputs: Inputs, spec: Spec) -> "Sizes":
        labels = inputs.labels
        given = labels.shape[1] if labels is not None and labels.ndim == 2 else 1
        slots = given + int(spec.term == interface.JNPL)
        powers = (
            len(_fit(inputs.dof.dtype == torch.float64, spec.half, weighs(inputs, spec)))
            if spec.bounded
            else 2
        )
        record = int(problem.ROW_FIELDS) + int(problem.SLOT_FIELDS) * slots + powers + 1
        return Sizes(given, slots, powers, record, round_up(inputs.means.shape[1], 8))


def configure(inputs: Inputs, spec: Spec, sharded: bool) -> Config:
    target = "dense" if inputs.labels is None else "plain" if inputs.weights is None else "mixed"
    choices = (spec.term, spec.bounded, spec.dof_rule, spec.reduction, spec.half)
    shape = (inputs.means.shape[1], inputs.dof.dtype == torch.float64, sharded)
    return _config(choices, shape, target, weighs(inputs, spec), Sizes.of(inputs, spec))


@functools.cache
def _config(
    choices: tuple[int, ...], shape: tuple[int, bool, bool], target: str, weighs: bool, sizes: Sizes
) -> Config:
    term, bounded, dof_rule, reduction, half = choices
    dim, double, sharded = shape
    # A dense target's rows are read in the same blocks, so those must not be narrow.
    columns = min(max(1 << (dim - 1).bit_length(), 64), _WHOLE_BLOCK)
    return Config(
        term=_TERMS[term],
        bounded=bool(bounded),
        dof_rule=_DOF_RULES[dof_rule],
        reduction=REDUCTIONS[reduction],
        target=target,
        weighs=weighs,
        sharded=sharded,
        half=bool(half),
        wide=tl.float64 if double else tl.float32,
        precision="ieee" if double else "tf32x3",
        dim=dim,
        delta=math.log(dim) / 2,
        q=_fit(double, half, weighs),
        slot_block=1 << (sizes.slots - 1).bit_length(),
        whole_rows=_WHOLE_BLOCK // columns,
        whole_columns=columns,
        **sizes._asdict(),
    )


def numbers(spec: Spec, total: int, double: bool) -> tuple[Numbers, ...]:
    """Triton passes a float as fp32, and three of those hold the 53 bits of an fp64."""
    values = Numbers._make((*spec[interface.INTEGERS :], float(total)))
    if not double:
        return (values,)
    pieces, rest = [], np.array(values)
    for _ in range(3):
        piece = rest.astype(np.float32)
        pieces.append(Numbers(*piece.tolist()))
        rest = rest - piece
    return tuple(pieces)


class Chip(NamedTuple):
    processors: int
    hopper: bool

    def bucket(self, batch: int, classes: int) -> str:
        """The bucket of TILES for fp16 operands."""
        if batch * classes < self.processors * 128 * 128:
            return "small"
        return "large" if self.hopper else "large, other GPUs"


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return Chip(2, True)  # the interpreter: few programs, yet enough to split the work
    properties = torch.cuda.get_device_properties(device)
    return Chip(properties.multi_processor_count, properties.major == 9)


class Plan(NamedTuple):
    """How one call divides its work, and its workspace.

    The kept gaps take at most a quarter of that, partial sums an eighth, and a chunk the rest.
    """

    config: Config
    batch: int
    classes: int
    workspace: int
    chip: Chip

    def tile(self, kernel: str) -> Tile:
        """The setting of the narrowest bucket that the table has for this call."""
        dense = self.config.target == "dense"
        if not self.config.half:
            bucket = "fp64" if self.config.wide == tl.float64 else "fp32"
            special = f"{bucket}, dense" if dense else bucket
        else:
            bucket = self.chip.bucket(self.batch, self.classes)
            special = "dense" if dense and bucket != "small" else bucket
        return TILES.get((kernel, special)) or TILES[kernel, bucket]

    @property
    def itemsize(self) -> int:
        return self.config.wide.primitive_bitwidth // 8

    def parts(self, tile: Tile, fields: int) -> int:
        """Into how many parts a sweep cuts the classes: up to four waves of programs."""
        wave = _RESIDENT * self.chip.processors
        wanted = min(4 * wave // ceil_div(self.batch, tile.rows), wave)
        room = self.workspace // 8 // (self.batch * fields * self.itemsize)
        return max(min(wanted, room, ceil_div(self.classes, tile.columns)), 1)

    def splits(self, tile: Tile) -> int:
        """Into how many the features' product cuts a chunk: one wave, of at least 4 steps each."""
        pitch = self.config.pitch
        programs = ceil_div(self.batch, tile.rows) * ceil_div(pitch, tile.columns)
        wanted = min(_RESIDENT * self.chip.processors // programs, _MOST_SPLITS)
        room = self.workspace // 8 // (self.batch * pitch * self.itemsize)
        return max(min(wanted, room, self.classes // (4 * tile.depth)), 1)

    def chunk(self, tile: Tile, taken: int) -> int:
        """The classes in a chunk, once `taken` bytes are gone. Chunks are even, with no sliver."""
        entry = 2 if self.config.half else self.itemsize
        per_class = self.batch * entry + 2 * ceil_div(self.batch, tile.rows) * self.itemsize
        fits = (self.workspace - taken) // per_class
        step = tile.columns if fits >= tile.columns else GRAIN
        steps = ceil_div(self.classes, step)
        width = ceil_div(steps, ceil_div(steps, max(fits // step, 1))) * step
        return min(width, round_up(self.classes, GRAIN))
