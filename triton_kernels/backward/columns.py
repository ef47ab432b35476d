"""The pass over a chunk of stored pushes: the sums over each class's rows that no product gives.

A push tells its own cosine, so the pass needs no product. It leaves Gradients.column_sums.

The first chunk's launch also writes the other operand of the means' product: each unit feature
times its row's factor, in `tile_unit`. That is bf16, as the pushes are, and 8 bits would not
resolve the tangent of a row next to a mean. So a second piece holds what rounding lost, for the
blocks of classes that are marked NEAR.
"""

import triton
import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.backward.tile import tile_unit
from student_ext.triton_kernels.language import (
    add_up,
    constant,
    device,
    least,
    rough_inverse,
    rough_log2,
    span,
    to_bf16,
    widened,
)
from student_ext.triton_kernels.launch import ceil_div
from student_ext.triton_kernels.math import pushes
from student_ext.triton_kernels.math import strip as strips
from student_ext.triton_kernels.math.elementary import LN2, expm1, log1p
from student_ext.triton_kernels.plan import GRAIN, Plan
from student_ext.triton_kernels.problem import Chunk, Gradients, Problem

NEAR_GAP = constant(0.06)  # from this 1 - cos on, one piece errs by less than 0.5% of the tangent
FARTHEST = constant(40.0)  # log2 y behind a push of 0. It is finite, so that 0 times y is 0


def sum_columns(plan: Plan, p: Problem, g: Gradients, chunk: Chunk) -> None:
    blocking = plan.blocking("columns")
    programs = g.column_sums.shape[0] * (chunk.width * GRAIN // blocking.columns)
    if chunk.first == 0 and g.scaled_features is not None:
        programs += ceil_div(plan.batch, plan.config.whole_rows)
    plan.launch(sum_columns_kernel, programs, blocking, p, g, *chunk)


@triton.jit(do_not_specialize=["first", "width", "batch", "classes", "offset"])
def sum_columns_kernel(
    p, g, first, width, batch, classes, offset, C: tl.constexpr, T: tl.constexpr
):
    first, width = first.to(tl.int64) * at.GRAIN, width.to(tl.int64) * at.GRAIN
    program, batch = tl.program_id(0).to(tl.int64), batch.to(tl.int64)
    across = width // T.columns
    summing = at.round_up(batch, T.rows) // T.rows * across
    if program < summing:
        place = (program // across, program % across * T.columns, first, width)
        if strips.is_lean(p, first + place[1], classes, T):
            sum_block(p, g, place, batch, classes, C, T, True)
        else:
            sum_block(p, g, place, batch, classes, C, T, False)
    elif g.scaled_features is not None:
        scale_features(p, g, at.block(program - summing, C.whole_rows), batch, C)


@device
def sum_block(p, g, place, batch, classes, C: tl.constexpr, T: tl.constexpr, LEAN: tl.constexpr):
    row_block, inside, first, width = place
    curves = pushes.read_curves(p, first + inside, 0, classes, 0, T.columns, 1)
    start, lane, down = row_block * T.rows, tl.arange(0, T.columns), tl.arange(0, T.strip)
    height = tl.minimum(batch - start, T.rows).to(tl.int32)
    entries = g.tile + (start * width + inside) + (down[:, None] * width + lane[None, :])
    record, unit = p.record + start * C.record + down * C.record, tile_unit(p, g, C)
    inv_decay, per_unit = rough_inverse(curves.decay), 1 / unit
    origin = (tl.load(p.terms + at.SHARED_REFERENCE) - curves.height) * inv_decay

    # The sums of G, of G y and of G y log2 y; unless LEAN, of G, of G u and of G * dof_term.
    total = tl.full((T.strip, T.columns), 0, tl.float32)
    gapped, logged, nearest = total, total, total + FARTHEST
    for done in span(0, height, T.strip, loop_unroll_factor=4):
        valid = down < height - done
        push = widened(tl.load(entries, valid[:, None], 0.0))
        factor = pushes.row_factors(g, record, start + done + down, valid, C) * per_unit
        grad = push * (factor * tl.load(record + at.RESCALE))[:, None]
        if LEAN:
            log2_y = tl.minimum(rough_log2(push) * inv_decay + origin, FARTHEST)
            grad_y = grad * tl.exp2(log2_y)
            gapped += grad_y
            logged += grad_y * log2_y
        else:
            log2_e = rough_log2(push) + tl.load(record + at.REFERENCE)[:, None]
            log2_y = tl.minimum((log2_e - curves.height) * inv_decay, FARTHEST)
            u = expm1(log2_y * LN2, True)
            gapped += grad * u
            logged += grad * pushes.dof_term(pushes.Gaps(u, 1 + u, log2_y), curves, C)
        total += grad
        nearest = tl.minimum(nearest, log2_y)
        entries += T.strip * width
        record += T.strip * C.record
    if LEAN:
        logged = pushes.summed_dof_term(total, gapped, logged, curves, C)
        gapped -= total

    k = first + inside + lane
    sums = g.column_sums + row_block * at.COLUMN_FIELDS * width + inside + lane
    if g.dof is not None:
        inv_slope = tl.load(at.class_field(p, k, at.INV_SLOPE, classes))
        tl.store(sums + at.DOF_SUM * width, add_up(logged, 0) * inv_slope * unit)
    if g.means is not None:
        tl.store(sums + at.ALONG * width, add_up(total - gapped * rough_inverse(curves.rate), 0))
        near = least(nearest - log1p(NEAR_GAP * curves.rate, True) * (1 / LN2), None) < 0
        tl.store(sums + at.NEAR * width, near.to(tl.float32))


@device
def scale_features(p, g, rows, batch, C: tl.constexpr):
    valid = rows < batch
    record = p.record + rows * C.record
    counted = valid & (tl.load(record + at.COUNTED) != 0)
    factor = pushes.row_factors(g, record, rows, valid, C) / tile_unit(p, g, C)
    factor *= tl.load(record + at.RESCALE)
    for first in range(0, C.pitch, C.whole_columns):
        columns = at.columns_from(first, C.whole_columns)
        scaled = at.unit_features(p, rows, counted, columns, C) * factor[:, None]
        rounded = to_bf16(scaled)
        entries = g.scaled_features + rows[:, None] * C.pitch + columns
        exists = valid[:, None] & (columns < C.pitch)
        tl.store(entries, rounded, exists)
        tl.store(entries + batch * C.pitch, to_bf16(scaled - rounded.to(tl.float32)), exists)
