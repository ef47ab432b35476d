"""The forward pass of the route "stored": each row's sum, and its pushes in bf16.

The pushes are stored as E / 2^reference, with one reference a row that is fixed before the sweep.
With a head's own n, all the pushes that can occur fit the float range around one number. Only a
very small n spans more. Then the references are the rows' largest pushes, which costs a product.

The programs divide the work as in sweep.py.
"""

import triton
import triton.language as tl
from torch import Tensor

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.forward.sweep import cosines, divided, own_part
from student_ext.triton_kernels.language import (
    add_up,
    constant,
    copied,
    device,
    greatest,
    span,
    to_bf16,
)
from student_ext.triton_kernels.launch import round_up
from student_ext.triton_kernels.math import pushes
from student_ext.triton_kernels.math import strip as strips
from student_ext.triton_kernels.math.elementary import LOWEST
from student_ext.triton_kernels.math.sums import MOMENT
from student_ext.triton_kernels.plan import GRAIN, SPARE, Plan
from student_ext.triton_kernels.problem import Chunk, Problem

WIDEST_SPAN = constant(170.0)  # of the 254 binades, which leaves the others to the rows' factors
AT_ONCE = constant(512)
FIELDS = int(MOMENT) + 1
SIZES = ["first", "width", "count", "batch", "classes", "offset"]


def find_references(plan: Plan, p: Problem) -> None:
    blocking, count, programs = divided(plan, "store", plan.classes, waves=1)
    plan.launch(find_references_kernel, programs, blocking, p, count)


def store_pushes(plan: Plan, p: Problem) -> Tensor:
    """The parts of the rows' sums. The pushes go to `p.kept`, if that exists."""
    blocking, count, programs = divided(plan, "store", plan.classes, FIELDS)
    parts = p.record.new_empty(count, FIELDS, plan.batch)
    chunk = Chunk(0, round_up(plan.classes, SPARE) // GRAIN)
    plan.launch(store_pushes_kernel, programs, blocking, p, p.kept, parts, *chunk, count)
    return parts


def store_again(plan: Plan, p: Problem, out: Tensor, chunk: Chunk) -> None:
    """A chunk of the pushes, for a backward pass whose workspace could not keep them all."""
    blocking, count, programs = divided(plan, "store", chunk.width * GRAIN)
    plan.launch(store_pushes_kernel, programs, blocking, p, out, None, *chunk, count)


@triton.jit(do_not_specialize=SIZES)
def find_references_kernel(p, count, batch, classes, offset, C: tl.constexpr, T: tl.constexpr):
    batch = batch.to(tl.int64)
    part, start, rows = own_part(p, batch, C, T)
    valid = start + tl.arange(0, T.rows) < batch
    least, most = possible_pushes(p, classes)
    if most - least <= WIDEST_SPAN:
        tl.store(rows.record + at.REFERENCE, (least + most) / 2, valid & (part == 0))
        tl.store(p.terms + at.SHARED_REFERENCE, (least + most) / 2, tl.program_id(0) == 0)
    else:
        if tl.program_id(0) == 0:
            mark_all_extreme(p, classes)
        largest = tl.full((T.rows,), LOWEST, tl.float32)
        for number in span(part, at.round_up(classes, T.columns) // T.columns, count):
            column = tl.cast(number, tl.int64) * T.columns
            pieces = strips.cut(cosines(p, start, column, C, T), constant(T.strip))
            found = tl.full((T.rows, T.strip), LOWEST, tl.float32)
            for j in tl.static_range(len(pieces)):
                curves = pushes.read_curves(p, column, j * T.strip, classes, offset, T.strip, 1)
                log2_e = pushes.log2_push(pushes.gaps_of(pieces[j], rows, curves, False), curves)
                found = tl.maximum(found, tl.where(strips.is_slot(rows, curves, C), LOWEST, log2_e))
            largest = tl.maximum(largest, greatest(found, 1))
        # A maximum does not depend on the order, so the results still repeat bit for bit.
        tl.atomic_max(rows.record + at.REFERENCE, largest, valid, sem="relaxed")


@device
def mark_all_extreme(p, classes):
    """LEAN code takes one reference for all rows."""
    blocks = at.round_up(classes, at.CLASS_BLOCK) // at.CLASS_BLOCK
    for first in span(0, blocks, AT_ONCE):
        i = at.columns_from(first, AT_ONCE)
        tl.store(at.block_field(p, i, at.EXTREME, classes), 1.0, i < blocks)


@device
def possible_pushes(p, classes):
    """The least and the most that log2 E can be, over all classes and all directions."""
    blocks = at.round_up(classes, at.CLASS_BLOCK) // at.CLASS_BLOCK
    below = tl.full((1, AT_ONCE), LOWEST, tl.float32)
    above = below
    for first in span(0, blocks, AT_ONCE):
        i = tl.minimum(at.columns_from(first, AT_ONCE), blocks - 1)
        below = tl.maximum(below, -tl.load(at.block_field(p, i, at.LEAST_PUSH, classes)))
        above = tl.maximum(above, tl.load(at.block_field(p, i, at.MOST_PUSH, classes)))
    return -greatest(below, None), greatest(above, None)


@triton.jit(do_not_specialize=SIZES)
def store_pushes_kernel(
    p, out, parts, first, width, count, batch, classes, offset, C: tl.constexpr, T: tl.constexpr
):
    """`out` is [B, width] for the classes of a Chunk. Either it or `parts` may be None."""
    first, width = first.to(tl.int64) * at.GRAIN, width.to(tl.int64) * at.GRAIN
    batch = batch.to(tl.int64)
    part, start, rows = own_part(p, batch, C, T)
    total = tl.full((T.rows, 8), 0, tl.float32)
    tiles = width // T.columns
    tl.assume(part < tiles)  # a path around the loop would cost registers inside it
    for number in span(part, tiles, count):
        done = tl.cast(number, tl.int64) * T.columns
        lean = strips.is_lean(p, first + done, classes, T)
        pushes.prefetch_curves(p, first + done, classes, constant(T.columns))
        cos = cosines(p, start, first + done, C, T)
        place = (start * width + done, width, (batch - start).to(tl.int32))
        total = add_tile(total, p, out, cos, rows, place, first + done, classes, offset, lean, C, T)
    if parts is not None:
        own, reference = start + tl.arange(0, T.rows), tl.load(rows.record + at.REFERENCE)
        sums = parts + part * (MOMENT + 1) * batch + own
        pushes.store_total(sums, add_up(total, 1), reference, own < batch, batch, C)


@device
def add_tile(
    total, p, out, cos, rows, place, column, classes, offset, lean, C: tl.constexpr, T: tl.constexpr
):
    """Stores the tile's pushes, and adds its f to `total`, which has two columns for a thread."""
    corner, width, height = place
    down = strips.lanes(column, T.rows)[:, None]
    shared = tl.load(p.terms + at.SHARED_REFERENCE)
    pieces = strips.cut(cos, constant(T.strip))
    for j in tl.static_range(len(pieces)):
        curves = pushes.read_curves(p, column, j * T.strip, classes, offset, T.strip, 1)
        if lean:
            gaps = pushes.gaps_of(pieces[j], rows, curves, True)
            log2_e = (curves.height - shared) + curves.decay * gaps.log2_y
        else:
            gaps = pushes.gaps_of(pieces[j], rows, curves, False)
            log2_e = pushes.log2_push(gaps, curves) - strips.field(rows, at.REFERENCE)
        # Triton 3.6 would compute the pushes again in the layout of the store, and spill.
        push = copied(tl.where(strips.is_slot(rows, curves, C), 0.0, tl.exp2(log2_e)), False)
        if out is not None:
            entries = out + corner + (down * width + tl.arange(0, T.strip)[None, :])
            tl.store(entries + j * T.strip, to_bf16(push), down < height)
        f = strips.cut(push * (gaps.y * curves.inv_slope), 8)
        for i in tl.static_range(len(f)):
            total += f[i]
    return total
