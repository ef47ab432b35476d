"""The forward pass over B x K: each tile of the product becomes a few sums for each row.

A program owns a block of rows and every `count`-th block of classes, and leaves one part of those
rows' sums. Programs that start together share their means.
"""

import triton
import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels import strip as strips
from student_ext.triton_kernels.bases import apl_spread
from student_ext.triton_kernels.elementary import LOWEST, at_least, exp_below
from student_ext.triton_kernels.language import add_up, constant, device, greatest, span
from student_ext.triton_kernels.sums import (
    DENSE_FIELDS,
    LARGEST,
    MOMENT,
    DenseSums,
    add_strip,
    empty_sums,
    join,
    store_sums,
    under,
)

SIZES = ["count", "batch", "classes", "offset"]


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
def sweep(p, parts, count, batch, classes, offset, C: tl.constexpr, T: tl.constexpr):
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


@triton.jit(do_not_specialize=SIZES)
def weigh(p, parts, count, batch, classes, offset, C: tl.constexpr, T: tl.constexpr):
    """The second sweep, for weight outside the slots. The rows are settled by now."""
    spec = at.read_numbers(p, C)
    batch = batch.to(tl.int64)
    part, start, rows = own_part(p, batch, C, T)
    zero = tl.full((T.rows, T.strip), 0, C.wide)  # no top moves, so the row sums can wait
    sums = DenseSums(zero, zero, zero, zero, zero, zero, zero)
    pitch = at.round_up(classes, at.GRAIN)
    for number in span(part, at.round_up(classes, T.columns) // T.columns, count):
        column = tl.cast(number, tl.int64) * T.columns
        if p.kept is None:
            pieces = strips.cut(cosines(p, start, column, C, T), constant(T.strip))
        for j in tl.static_range(constant(T.columns // T.strip)):
            columns = strips.read_columns(p, column, j * T.strip, classes, offset, T.strip, 1)
            if p.kept is None:
                cos = pieces[j]
            else:
                kept = p.kept + rows.index * pitch + columns.k
                cos = 1 + tl.load(kept, columns.k < pitch, 0.0).to(C.wide)
            found = strips.density(p, cos, rows, columns, classes, spec, C, False, False)
            slotted = strips.is_slot(rows, columns, C)
            z = tl.where(slotted, LOWEST, found.z)
            if C.term == "rank":
                sums = add_ahead(sums, rows, z, C)
            else:
                sums = add_weighted(sums, rows, columns, found.target, z, cos, slotted, spec, C)
    own = start + tl.arange(0, T.rows)
    out = parts + part * DENSE_FIELDS * batch + own
    for j in tl.static_range(LARGEST):
        tl.store(out + j * batch, add_up(sums[j], 1), own < batch)
    tl.store(out + LARGEST * batch, greatest(sums.largest, 1), own < batch)


@device
def add_ahead(sums, rows, z, C: tl.constexpr):
    behind = (z <= strips.field(rows, at.LABEL_Z)) | (z < LOWEST / 2)
    count = sums.loss + (~behind).to(C.wide)
    return DenseSums(count, sums[1], sums[2], sums[3], sums[4], sums[5], sums[6])


@device
def add_weighted(sums, rows, columns, target, z, cos, slotted, spec, C: tl.constexpr):
    f = exp_below(z, strips.field(rows, at.TOP), 1.0, C.half)
    weight, log_p, value, slope, own_slope = strips.apply_base(
        rows, columns, target, z, f, slotted, spec, C
    )
    loss = sums.loss + weight * (value + (spec.center_weight * spec.scale) * at_least(1 - cos, 0.0))
    g = weight * slope
    follower = tl.where(f > strips.field(rows, at.LEAD_ABOVE), 0.0, g)
    grad, lead_grad = sums.grad + follower, sums.lead_grad + (g - follower)

    whole, spread, grad_v, largest = sums.weight, sums.spread, sums.grad_v, sums.largest
    if C.term == "jnpl":
        whole += weight
    if C.term == "apl":
        spread += apl_spread(weight * log_p, strips.field(rows, at.SUM_LOG_P), spec)
    if C.bounded:
        follower *= own_slope
        grad_v += follower
    if C.half:
        largest = tl.maximum(largest, tl.abs(follower) + spec.center_weight * tl.abs(weight))
    return DenseSums(loss, whole, spread, grad, grad_v, lead_grad, largest)
