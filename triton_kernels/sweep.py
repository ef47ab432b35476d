"""The forward pass over B x K: each tile of the product becomes a few sums for each row.

A program owns a block of rows and every `count`-th block of classes, and leaves one part of those
rows' sums. Programs that start together share their means.
"""

import triton
import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels import strip as strips
from student_ext.triton_kernels.bases import apl_spread
from student_ext.triton_kernels.elementary import LOWEST, exp_below
from student_ext.triton_kernels.language import add_up, constant, device, greatest, span
from student_ext.triton_kernels.sums import (
    DENSE_FIELDS,
    DENSE_PEAK,
    POWER,
    DenseSums,
    add_tile,
    empty_sums,
    store_sums,
)

SIZES = ["count", "batch", "classes", "offset"]


@device
def own_part(batch, T: tl.constexpr):
    """This program's part, its first row, its rows, and which of them exist."""
    program = tl.program_id(0).to(tl.int64)
    row_blocks = at.round_up(batch, T.rows) // T.rows
    rows = at.block(program % row_blocks, T.rows)
    return (
        program // row_blocks,
        program % row_blocks * T.rows,
        tl.minimum(rows, batch - 1),
        rows < batch,
    )


@triton.jit(do_not_specialize=SIZES)
def sweep(p, parts, count, batch, classes, offset, C: tl.constexpr, T: tl.constexpr):
    spec = at.read_numbers(p, C)
    batch = batch.to(tl.int64)
    part, start, rows, valid = own_part(batch, T)
    sums = empty_sums(rows, C)
    for number in span(part, at.round_up(classes, T.columns) // T.columns, count):
        column = tl.cast(number, tl.int64) * T.columns
        gaps = strips.multiply_gaps(p, start, column, batch, classes, C, T)
        if p.kept is not None:
            strips.store_gaps(p.kept, gaps, start, column, batch, at.round_up(classes, at.GRAIN), T)
        gaps = strips.cut(gaps, T)
        for j in tl.static_range(len(gaps)):
            k = at.block(number * len(gaps) + j, T.strip)
            columns = strips.read_columns(p, k, classes, offset)
            strip = strips.read_strip(p, gaps[j], rows, None, columns, classes, spec, C)
            sums = add_tile(sums, tl.where(strip.slotted, LOWEST, strip.z), columns.label, C)
    store_sums(parts + part * (POWER + C.powers) * batch + rows, sums, valid, batch, C)


@triton.jit(do_not_specialize=SIZES)
def weigh(p, parts, count, batch, classes, offset, C: tl.constexpr, T: tl.constexpr):
    """The second sweep, for weight outside the slots. The rows are settled by now."""
    spec = at.read_numbers(p, C)
    batch = batch.to(tl.int64)
    part, start, rows, valid = own_part(batch, T)
    zero = tl.full((T.rows, T.strip), 0, C.wide)  # no top moves, so the row sums can wait
    sums = DenseSums(zero, zero, zero, zero, zero, zero, zero)
    for number in span(part, at.round_up(classes, T.columns) // T.columns, count):
        if p.kept is None:
            column = tl.cast(number, tl.int64) * T.columns
            gaps = strips.multiply_gaps(p, start, column, batch, classes, C, T)
            gaps = strips.cut(gaps, T)
        for j in tl.static_range(constant(T.columns // T.strip)):
            k = at.block(number * (T.columns // T.strip) + j, T.strip)
            if p.kept is None:
                gap = gaps[j]
            else:
                kept = p.kept + rows[:, None] * at.round_up(classes, at.GRAIN) + k[None, :]
                gap = tl.load(kept, (k < at.round_up(classes, at.GRAIN))[None, :], 1.0).to(C.wide)
            columns = strips.read_columns(p, k, classes, offset)
            strip = strips.read_strip(p, gap, rows, None, columns, classes, spec, C)
            z = tl.where(strip.slotted, LOWEST, strip.z)
            if C.term == "rank":
                sums = add_ahead(sums, p, strip, z, C)
            else:
                sums = add_weighted(sums, p, strip, columns, z, gap, spec, C)
    out = parts + part * DENSE_FIELDS * batch + rows
    for j in tl.static_range(DENSE_PEAK):
        tl.store(out + j * batch, add_up(sums[j], 1), valid)
    tl.store(out + DENSE_PEAK * batch, greatest(sums.peak, 1), valid)


@device
def add_ahead(sums, p, strip, z, C: tl.constexpr):
    behind = (z <= strips.row_field(p, strip, at.LABEL_Z, C)[:, None]) | (z < LOWEST / 2)
    count = sums.loss + (~behind).to(C.wide)
    return DenseSums(count, sums[1], sums[2], sums[3], sums[4], sums[5], sums[6])


@device
def add_weighted(sums, p, strip, columns, z, gap, spec, C: tl.constexpr):
    f = exp_below(z, strips.row_field(p, strip, at.TOP, C), C.half)
    weight, log_p, value, slope = strips.apply_base(p, strip, columns, z, f, spec, C)
    loss = sums.loss + weight * (value + (spec.center_weight * spec.scale) * gap)
    g = weight * slope
    follower = tl.where(f > strips.row_field(p, strip, at.LEAD_ABOVE, C)[:, None], 0.0, g)
    grad, lead_grad = sums.grad + follower, sums.lead_grad + (g - follower)

    mass, spread, grad_v, peak = sums.mass, sums.spread, sums.grad_v, sums.peak
    if C.term == "JNPL":
        mass += weight
    if C.term == "APL":
        spread += apl_spread(
            weight * log_p, strips.row_field(p, strip, at.SUM_LOG_P, C)[:, None], spec
        )
    if C.bounded:
        follower *= strips.row_field(p, strip, at.GAIN, C)[:, None] * f
        grad_v += follower
    if C.half:
        peak = tl.maximum(peak, tl.abs(follower) + spec.center_weight * tl.abs(weight))
    return DenseSums(loss, mass, spread, grad, grad_v, lead_grad, peak)
