"""The general route's pass over B x K: each tile of the product becomes a few sums for each row.

A program owns a block of rows and every `count`-th block of classes, and leaves one part of those
rows' sums. Programs that start together share their means.
"""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.language import add_up, constant, device, greatest, span
from student_ext.triton_kernels.launch import ceil_div, per_plan
from student_ext.triton_kernels.math import strip as strips
from student_ext.triton_kernels.math.elementary import LOWEST
from student_ext.triton_kernels.math.sums import (
    MOMENT,
    add_strip,
    empty_sums,
    join,
    store_sums,
    under,
)
from student_ext.triton_kernels.plan import Plan
from student_ext.triton_kernels.problem import Problem
from student_ext.triton_kernels.tuning import Blocking

SIZES = ["count", "batch", "classes", "offset"]


def sweep(plan: Plan, p: Problem) -> Tensor:
    """The parts of Sums, [parts, fields, B]."""
    fields = int(MOMENT) + plan.config.moments
    if plan.config.term == "rank":  # it compares logits, and needs no sum
        return p.record.new_empty(0, fields, plan.batch)
    blocking, count, programs = divided(plan, "sweep", plan.classes, fields)
    parts = p.record.new_empty(count, fields, plan.batch)
    plan.launch(sweep_kernel, programs, blocking, p, parts, count)
    return parts


@per_plan
def divided(
    plan: Plan, kernel: str, classes: int, fields: int = 1, waves: int = 4
) -> tuple[Blocking, int, int]:
    """A sweep's blocking, how many parts it cuts the classes into, and its programs.

    The parts, of `fields` numbers a row, take up to an eighth of the workspace.
    """
    blocking = plan.blocking(kernel)
    if plan.pitch <= blocking.depth:  # Triton 3.6 would pipeline the loop over tiles, and fail
        blocking = replace(blocking, stages=1)
    wave, row_blocks = blocking.resident * plan.chip.processors, ceil_div(plan.batch, blocking.rows)
    room = plan.spec.workspace // 8 // (plan.batch * fields * plan.wide.itemsize)
    count = max(min(waves * wave // row_blocks, wave, room, ceil_div(classes, blocking.columns)), 1)
    return blocking, count, count * row_blocks


@device
def own_part(p, batch, C: tl.constexpr, T: tl.constexpr):
    """This program's part, its first row, and its Rows."""
    program = tl.program_id(0).to(tl.int64)
    row_blocks = at.round_up(batch, T.rows) // T.rows
    start = program % row_blocks * T.rows
    rows = strips.read_rows(p, start, 0, batch, T.rows, 0, C)
    return program // row_blocks, start, rows


@device
def cosines(p, start, column, C: tl.constexpr, T: tl.constexpr):
    features, means = p.unit_features + start * C.pitch, p.unit_means + column * C.pitch
    down, across = strips.lanes(column, T.rows), strips.lanes(column, T.columns)
    return strips.multiply(features, down, means, across, C, T)


@triton.jit(do_not_specialize=SIZES)
def sweep_kernel(p, parts, count, batch, classes, offset, C: tl.constexpr, T: tl.constexpr):
    spec = at.read_numbers(p, C)
    batch = batch.to(tl.int64)
    part, start, rows = own_part(p, batch, C, T)
    own = start + tl.arange(0, T.rows)
    sums = empty_sums(own, C)
    tiles = at.round_up(classes, T.columns) // T.columns
    tl.assume(part < tiles)  # a path around the loop would cost registers inside it
    for number in span(part, tiles, count):
        column = tl.cast(number, tl.int64) * T.columns
        lean = C.lean and strips.is_lean(p, column, classes, T)
        cos = cosines(p, start, column, C, T)
        if p.kept is not None:
            keep(p, cos, start, column, batch, classes, T)
        place = (column, classes, offset)
        if C.lean and lean:
            sums = add_tile(sums, p, cos, rows, place, spec, C, T, True)
        else:
            sums = add_tile(sums, p, cos, rows, place, spec, C, T, False)
    store_sums(parts + part * (MOMENT + C.moments) * batch + own, sums, own < batch, batch, C)


@device
def keep(p, cos, start, column, batch, classes, T: tl.constexpr):
    """cos - 1 keeps its digits next to a mean. 1 - cos would stay in registers for `density`."""
    pitch = at.round_up(classes, at.GRAIN)
    rows = strips.lanes(column, T.rows)[:, None]
    out = p.kept + (start * pitch + column) + (rows * pitch + tl.arange(0, at.GRAIN)[None, :])
    valid = rows < (batch - start).to(tl.int32)
    pieces = strips.cut(cos, at.GRAIN)
    for j in tl.static_range(len(pieces)):
        gaps = (pieces[j] - 1).to(p.kept.dtype.element_ty)
        tl.store(out + j * at.GRAIN, gaps, valid & (column + j * at.GRAIN < pitch))


@device
def add_tile(sums, p, cos, rows, place, spec, C: tl.constexpr, T: tl.constexpr, LEAN: tl.constexpr):
    """Two rounds over the strips, so that threads exchange their rows' numbers once a tile."""
    column, classes, offset = place
    cos = strips.cut(cos, constant(T.strip))
    z, largest = (), tl.full(cos[0].shape, LOWEST, C.wide)
    for j in tl.static_range(len(cos)):
        columns = strips.read_columns(p, column, j * T.strip, classes, offset, T.strip, 1)
        found = strips.density(p, cos[j], rows, columns, classes, spec, C, LEAN, False)
        z += (tl.where(strips.is_slot(rows, columns, C), LOWEST, found.z),)
        largest = tl.maximum(largest, z[j])
    sums = under(sums, tl.maximum(sums.top, greatest(largest, 1)), C)

    more = empty_sums(largest, C)
    for j in tl.static_range(len(cos)):
        if len(cos) > 1:
            columns = strips.read_columns(p, column, j * T.strip, classes, offset, T.strip, 1)
        more = add_strip(more, z[j], sums.top[:, None], columns, C)
    z_sum = sums.z_sum
    if C.term == "apl" and not C.bounded:
        z_sum += add_up(more.z_sum, 1)
    return join(sums, more, z_sum, C)
