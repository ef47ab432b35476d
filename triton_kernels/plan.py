"""How a call divides its work and its workspace. Each signature is planned once.

The kept gaps take at most a quarter of the workspace, partial sums an eighth, and a chunk the rest.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from student_ext.triton_kernels import close, finish, prepare, slots, sums
from student_ext.triton_kernels.arena import Layout
from student_ext.triton_kernels.launch import Kernels, kernels_for
from student_ext.triton_kernels.signature import (
    CLASS_BLOCK,
    GRAIN,
    SPARE,
    Signature,
    ceil_div,
    configure,
    round_up,
)
from student_ext.triton_kernels.tiles import TILES, Tile

# Up to this many slots, `close` sorts them by counting, which costs their square but no launch.
COUNTING_SORT = 4096
_MOST = 2**31 - 1024  # classes, slots and places inside one tile have 32 bits; offsets have 64
_MOST_SPLITS = 64  # the last launch adds them up one after another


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


class Sweep(NamedTuple):
    tile: Tile
    parts: int  # it leaves [parts, fields, B]
    fields: int
    programs: int


class Chunk(NamedTuple):
    first: int  # class, in units of GRAIN
    width: int  # likewise
    tile_programs: int
    product_programs: int


class Backward(NamedTuple):
    tile: Tile
    product: Tile
    row_blocks: int
    splits: int
    chunks: list[Chunk]
    run_programs: int  # 0 if `close` has sorted the slots
    finish_programs: int
    scratch: Layout  # the buffers of Gradients
    kernels: Kernels


class Plan:
    def __init__(self, signature: tuple[Any, ...], chip: Chip, total: int | None) -> None:
        """`total` is the number of classes on all ranks, if they are sharded."""
        s = self.signature = Signature._make(signature)
        self.config = config = configure(s, total is not None)
        self.batch, self.classes, self.total = s.batch, s.classes, total or s.classes
        self.chip, self.device, self.double = chip, s.device, s.wide == torch.float64
        self.slots, self.state = s.batch * s.slots, s.state()
        if max(self.total, self.slots, s.pitch * 256) > _MOST:
            raise ValueError(
                f"backend 'triton' takes up to {_MOST} classes and labels and {_MOST // 256} "
                f"dimensions, but has {self.total}, {self.slots} and {s.dim}"
            )
        self.prepare_programs = (
            ceil_div(s.batch, config.whole_rows)
            + ceil_div(s.classes, CLASS_BLOCK)
            + ceil_div(s.classes, config.whole_rows)
            + ceil_div(SPARE * max(s.pitch, s.record), int(prepare.BLANKS))
        )
        self.row_programs = ceil_div(s.batch, int(close.ROWS))
        self.sort_programs = ceil_div(self.slots, int(close.ROWS)) * (self.slots <= COUNTING_SORT)
        self.first_sweep = self.sweep("sweep", int(sums.MOMENT) + s.moments)
        self.second_sweep = self.sweep("weigh", int(sums.DENSE_FIELDS))
        self._choices = (config, s.features, s.means, s.dense, s.device, s.kept > 0)
        self.kernels = kernels_for(*self._choices, self.first_sweep.tile, self.second_sweep.tile)
        self.backward = functools.cache(self._backward)

    def tile(self, kernel: str) -> Tile:
        """The setting of the narrowest bucket that the table has for this call."""
        s = self.signature
        dense = s.target == "dense"
        if not s.half:
            bucket = "fp64" if s.wide == torch.float64 else "fp32"
            special = f"{bucket}, dense" if dense else bucket
        else:
            bucket = self.chip.bucket(s.batch, s.classes)
            special = "dense" if dense and bucket != "small" else bucket
        tile = TILES.get((kernel, special)) or TILES[kernel, bucket]
        if kernel != "products" and max(tile.rows, tile.columns) > SPARE:
            raise ValueError(f"a tile of {kernel} has at most {SPARE} rows and columns: {tile}")
        return tile

    def sweep(self, kernel: str, fields: int) -> Sweep:
        """It cuts the classes into parts, for up to four waves of programs."""
        s, tile = self.signature, self.tile(kernel)
        wave, row_blocks = tile.resident * self.chip.processors, ceil_div(s.batch, tile.rows)
        room = s.workspace // 8 // (s.batch * fields * s.wide.itemsize)
        count = max(min(4 * wave // row_blocks, wave, room, ceil_div(s.classes, tile.columns)), 1)
        return Sweep(tile, count, fields, count * row_blocks)

    def splits(self, tile: Tile) -> int:
        """Into how many the features' product cuts a chunk: one wave, of at least 4 steps each."""
        s = self.signature
        programs = ceil_div(s.batch, tile.rows) * ceil_div(s.pitch, tile.columns)
        wanted = min(tile.resident * self.chip.processors // programs, _MOST_SPLITS)
        room = s.workspace // 8 // (s.batch * s.pitch * s.wide.itemsize)
        return max(min(wanted, room, s.classes // (4 * tile.depth)), 1)

    def width(self, tile: Tile, splits: int) -> int:
        """The classes in a chunk. Chunks are even, with no sliver."""
        s = self.signature
        entry, wide = s.operand.itemsize, s.wide.itemsize
        taken = max(splits - 1, 0) * s.batch * s.pitch * wide + s.kept * entry
        fits = (s.workspace - taken) // (s.batch * entry + 2 * ceil_div(s.batch, tile.rows) * wide)
        step = tile.columns if fits >= tile.columns else GRAIN
        steps = ceil_div(s.classes, step)
        width = ceil_div(steps, ceil_div(steps, max(fits // step, 1))) * step
        return min(width, round_up(s.classes, GRAIN))

    def _backward(self, features: bool, means: bool, dof: bool, tallies: bool) -> Backward:
        s = self.signature
        tile, product = self.tile("weighted tile" if s.weighs else "tile"), self.tile("products")
        while product.columns >= 2 * max(s.pitch, 64):
            product = dataclasses.replace(product, columns=product.columns // 2)
        row_blocks, across = ceil_div(s.batch, tile.rows), ceil_div(s.pitch, product.columns)
        splits = self.splits(product) if features else 0
        width, chunks = self.width(tile, splits), []
        for first in range(0, s.classes, width):
            own = round_up(min(width, s.classes - first), GRAIN)
            programs = splits * ceil_div(s.batch, product.rows) * across
            programs += ceil_div(own, product.rows) * (across if means else dof)
            tile_programs = row_blocks * ceil_div(own, tile.columns)
            chunks.append(Chunk(first // GRAIN, own // GRAIN, tile_programs, programs))

        across = ceil_div(s.dim, int(slots.COLUMNS)) if means else dof
        runs = ceil_div(self.slots, int(slots.RUN)) if across and not self.sort_programs else 0
        programs = ceil_div(s.batch, self.config.whole_rows) * features
        programs += ceil_div(s.batch, int(finish.TALLIED)) * tallies
        programs += ceil_div(self.slots, int(slots.SLOTS)) * across
        scratch = Layout.of(
            (int(s.half and self.config.reduction == "none"), s.wide),
            (s.batch * width, s.operand),
            (row_blocks * 2 * width * (means or dof), s.wide),
            (splits * s.batch * s.pitch, s.wide),
            (runs * (s.dim + 1), s.wide),
        )
        needs = (features, means, dof, tallies)
        kernels = kernels_for(*self._choices, *needs, runs > 0, tile, product)
        return Backward(
            tile, product, row_blocks, splits, chunks, runs * across, programs, scratch, kernels
        )


planned = functools.lru_cache(256)(Plan)
