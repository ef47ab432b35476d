"""A call's launches, and how they share the workspace. Inputs of one outline are planned once.

The kept gaps take at most a quarter of the workspace, partial sums an eighth, and a chunk the rest.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from student_ext.triton_kernels import arguments, close, finish, prepare, problem, slots, sums
from student_ext.triton_kernels import tile as tile_kernels
from student_ext.triton_kernels.arena import Layout
from student_ext.triton_kernels.best import best
from student_ext.triton_kernels.launch import Launch, Pass, kernels_for
from student_ext.triton_kernels.products import products
from student_ext.triton_kernels.signature import (
    CLASS_BLOCK,
    GRAIN,
    SPARE,
    ceil_div,
    configure,
    round_up,
)
from student_ext.triton_kernels.sweep import sweep, weigh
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


class Backward(NamedTuple):
    work: Pass
    scratch: int  # bytes, for the buffers of Gradients
    sorts: bool  # the slots are too many for `close` to have sorted them


class Plan:
    def __init__(
        self,
        outlines: tuple[Any, ...],
        integers: tuple[int, ...],
        smooths: bool,
        shard: tuple[int, int] | None,
    ) -> None:
        """`outlines` are those of Inputs, `integers` Spec's, and `shard` its offset and total."""
        s = self.signature = arguments.checked(outlines, integers, smooths, shard is not None)
        self.config = config = configure(s, shard is not None)
        offset, self.total = shard or (0, s.classes)
        self.batch, self.place = s.batch, (s.batch, s.classes, offset)
        self.chip, self.double = chip_of(s.device), s.wide == torch.float64
        self.slots, self.state = s.batch * s.slots, s.state()
        if max(self.total, self.slots, s.pitch * 256) > _MOST:
            raise ValueError(
                f"backend 'triton' takes up to {_MOST} classes and labels and {_MOST // 256} "
                f"dimensions, but has {self.total}, {self.slots} and {s.dim}"
            )
        self._sort_programs = ceil_div(self.slots, int(close.ROWS)) * (self.slots <= COUNTING_SORT)
        self._choices = (config, s.device, s.kept > 0, *(entry and entry[1] for entry in outlines))
        self.backward, self.best = functools.cache(self._backward), functools.cache(self._best)
        if s.batch and config.term != "best":
            self.forward = self._forward()

    def _forward(self) -> Pass:
        """In the order of backend.py. The sweeps leave [parts, fields, B]."""
        config, last = self.config, (*self.place, self.config)
        rows, fields = ceil_div(self.batch, int(close.ROWS)), int(sums.MOMENT) + config.moments
        self.part_size = fields * self.batch
        self.message_shape = (fields + int(close.FOUND) * config.slots, self.batch)
        launches, self.parts, self.dense_parts = [self._prepare()], 0, 0
        if config.term != "rank":
            tile, self.parts, programs = self.sweep("sweep", fields)
            launches.append(Launch(sweep, programs, (self.parts, *last, tile)))
        if config.sharded:
            launches.append(Launch(close.summarise, rows, last))
        if config.weighs:
            tile, self.dense_parts, programs = self.sweep("weigh", int(sums.DENSE_FIELDS))
            launches.append(Launch(close.settle, rows, last))
            launches.append(Launch(weigh, programs, (self.dense_parts, *last, tile)))
        return self._pass([*launches, Launch(close.close, rows + self._sort_programs, last)])

    def _best(self, places: int) -> tuple[Pass, int]:
        tile, count, programs = self.sweep("best", 3 * places + 1)
        launch = Launch(best, programs, (count, *self.place[:2], places, self.config, tile))
        return self._pass([self._prepare(), launch], (places,)), count

    def _prepare(self) -> Launch:
        s, config = self.signature, self.config
        programs = (
            ceil_div(s.batch, config.whole_rows)
            + ceil_div(s.classes, CLASS_BLOCK)
            + ceil_div(s.classes, config.whole_rows)
            + ceil_div(SPARE * max(s.pitch, s.record), int(prepare.BLANKS))
        )
        # Without `debug` Triton drops the label's assert; with that alone, it adds others.
        options = {"debug": True, "sanitize_overflow": False}
        constants = (*self.place, self.total, s.ignore_index, config)
        return Launch(prepare.prepare, programs, constants, options)

    def _pass(self, launches: list[Launch], choices: tuple[Any, ...] = (), *kinds: Any) -> Pass:
        """`choices` are what else decides its kernels, and `kinds` the groups after Problem."""
        last = {launch.kernel.fn: launch.constants[-1] for launch in launches}  # Tile or Config
        kernels = kernels_for(*self._choices, *choices, *last.items())
        return Pass(launches, kernels, self.signature.device, (problem.Problem, self.state), *kinds)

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

    def sweep(self, kernel: str, fields: int) -> tuple[Tile, int, int]:
        """Its tile, the parts that it cuts the classes into, and its programs: up to four waves."""
        s, tile = self.signature, self.tile(kernel)
        if s.pitch <= tile.depth:  # the loop over the tiles would be pipelined, which fails in 3.6
            tile = dataclasses.replace(tile, stages=1)
        wave, row_blocks = tile.resident * self.chip.processors, ceil_div(s.batch, tile.rows)
        room = s.workspace // 8 // (s.batch * fields * s.wide.itemsize)
        count = max(min(4 * wave // row_blocks, wave, room, ceil_div(s.classes, tile.columns)), 1)
        return tile, count, count * row_blocks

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

    def _backward(self, features: bool, means: bool, dof: bool, outlines: Any) -> Backward:
        """`outlines` are those of the upstream gradient and the state."""
        s, config = self.signature, self.config
        arguments.check_backward(outlines, s)
        tile, product = self.tile("weighted tile" if s.weighs else "tile"), self.tile("products")
        while product.columns >= 2 * max(s.pitch, 64):
            product = dataclasses.replace(product, columns=product.columns // 2)
        row_blocks, across = ceil_div(s.batch, tile.rows), ceil_div(s.pitch, product.columns)
        splits = self.splits(product) if features else 0
        width, by_row = self.width(tile, splits), s.half and config.reduction == "none"
        launches = [Launch(tile_kernels.find_largest, 1, (s.batch, config))] if by_row else []
        last, sizes = (*self.place, config), (splits, row_blocks, s.batch, s.classes, config)
        for first in range(0, s.classes, width):
            own = round_up(min(width, s.classes - first), GRAIN)
            chunk, programs = (
                (first // GRAIN, own // GRAIN),
                row_blocks * ceil_div(own, tile.columns),
            )
            launches.append(Launch(tile_kernels.tile, programs, (*chunk, *last, tile)))
            programs = splits * ceil_div(s.batch, product.rows) * across
            programs += ceil_div(own, product.rows) * (across if means else dof)
            launches.append(Launch(products, programs, (*chunk, *sizes, product)))

        across = ceil_div(s.dim, int(slots.COLUMNS)) if means else dof
        runs = ceil_div(self.slots, int(slots.RUN)) if across and not self._sort_programs else 0
        if runs:
            launches.append(Launch(slots.sum_runs, runs * across, last, {"num_warps": 8}))
        programs = ceil_div(s.batch, config.whole_rows) * features
        programs += ceil_div(self.slots, int(slots.SLOTS)) * across
        options = {"num_warps": 8, "maxnreg": 128}
        launches.append(Launch(finish.finish, programs, (splits, *last), options))
        scratch = Layout.of(
            (int(by_row), s.wide),
            (s.batch * width, s.operand),
            (row_blocks * 2 * width * (means or dof), s.wide),
            (splits * s.batch * s.pitch, s.wide),
            (runs * (s.dim + 1), s.wide),
        )
        work = self._pass(launches, (features, means, dof), (problem.Gradients, scratch))
        return Backward(work, scratch.size, runs > 0)


planned = functools.lru_cache(256)(Plan)
