"""Both products of a chunk's tile G, in one launch: dx += G mu and dmu = G' x, on unit rows."""

import triton
import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.language import add_up, constant, device, span, store_rounded
from student_ext.triton_kernels.slots import raw_slope
from student_ext.triton_kernels.strip import cut
from student_ext.triton_kernels.tile import shared_upstream, tile_unit

SUMS_AT_ONCE = constant(8)


@triton.jit(do_not_specialize=["first", "width", "splits", "row_blocks", "batch", "classes"])
def products(
    p, g, first, width, splits, row_blocks, batch, classes, C: tl.constexpr, T: tl.constexpr
):
    """The features' programs come first: they run long, and the means' fill the gaps.

    `first` and `width` are in units of GRAIN, and `row_blocks` is that of the column sums.
    """
    first, width = first.to(tl.int64) * at.GRAIN, width.to(tl.int64) * at.GRAIN
    program = tl.program_id(0).to(tl.int64)
    ACROSS: tl.constexpr = (C.pitch + T.columns - 1) // T.columns
    down = at.round_up(batch, T.rows) // T.rows
    if program < splits * down * ACROSS:
        if g.features is not None:
            rows = at.block(program // ACROSS % down, T.rows)
            split = program // ACROSS // down
            chunk = (first, width, classes)
            add_feature_part(p, g, rows, program % ACROSS, chunk, split, splits, batch, C, T)
    elif g.column_sums is not None:
        program -= splits * down * ACROSS
        across = ACROSS if g.means is not None else 1
        inside = at.block(program // across, T.rows)
        k = first + inside
        held = (inside < width) & (k < classes)
        upstream = shared_upstream(p, g, C)
        if g.dof is not None:  # noqa: SIM102 - one is known when compiling, the other is not
            if program % across == 0:
                total = column_totals(g.column_sums + width, inside, width, row_blocks, C)
                tl.store(g.dof + k, total * upstream * raw_slope(p, k, held, C), held)
        if g.means is not None:
            part = mean_part(p, g, inside, program % across, width, batch, C, T)
            # Through the normalisation: unit mean . part is the column sum of G * cos.
            along = column_totals(g.column_sums, inside, width, row_blocks, C)
            along *= 1 - tl.load(at.class_field(p, k, at.SHORT, classes), held, 0.0)
            inv_norm = tl.load(at.class_field(p, k, at.MEAN_INV_NORM, classes), held, 0.0)
            factor = inv_norm * (tile_unit(p, g, C) * upstream)
            parts = cut(part, constant(T.strip))
            for j in tl.static_range(len(parts)):
                columns = at.block(program % across * len(parts) + j, T.strip)[None, :]
                inside_pitch = held[:, None] & (columns < C.pitch)
                mu = tl.load(p.unit_means + k[:, None] * C.pitch + columns, inside_pitch, 0.0)
                grad = parts[j] - along[:, None] * mu.to(C.wide)
                exists = held[:, None] & (columns < C.dim)
                out = g.means + k[:, None] * C.dim + columns
                store_rounded(out, grad * factor[:, None], exists)


@device
def add_feature_part(
    p, g, rows, number, chunk, split, splits, batch, C: tl.constexpr, T: tl.constexpr
):
    """One split of the chunk's classes. It has its own sum, so the order of additions is fixed."""
    first, width, classes = chunk
    columns = at.block(number, T.columns)[None, :]
    steps = at.round_up(width, T.depth) // T.depth
    begin, end = steps * split // splits, steps * (split + 1) // splits
    depth = at.block(begin, T.depth)
    tiles = g.tile + tl.minimum(rows, batch - 1)[:, None] * width + depth[None, :]
    means = p.unit_means + (first + depth)[:, None] * C.pitch + columns
    # What is left of the tile, and of the classes, from this split's start on.
    in_tile = (width - begin * T.depth).to(tl.int32)
    in_means = tl.minimum(in_tile, classes - first - begin * T.depth).to(tl.int32)
    lanes = tl.arange(0, T.depth)
    part = tl.full((T.rows, T.columns), 0, C.wide)
    for done in span(0, ((end - begin) * T.depth).to(tl.int32), T.depth):
        grad = tl.load(tiles, (lanes < in_tile - done)[None, :], 0.0)
        mu = tl.load(means, (lanes < in_means - done)[:, None] & (columns < C.pitch), 0.0)
        part = tl.dot(grad, mu, part, input_precision=C.precision, out_dtype=C.wide)
        tiles += T.depth
        means += T.depth * C.pitch
    sums = g.feature_sums + (split * batch + rows)[:, None] * C.pitch
    parts = cut(part, constant(T.strip))
    for j in tl.static_range(len(parts)):
        strip = at.block(number * len(parts) + j, T.strip)[None, :]
        exists = (rows < batch)[:, None] & (strip < C.pitch)
        tl.store(sums + strip, parts[j] + tl.load(sums + strip, exists & (first > 0), 0.0), exists)


@device
def mean_part(p, g, inside, number, width, batch, C: tl.constexpr, T: tl.constexpr):
    columns = at.block(number, T.columns)[None, :]
    lanes = tl.arange(0, T.depth)
    rows = lanes.to(tl.int64)
    tiles = g.tile + rows[None, :] * width + inside[:, None]
    features = p.unit_features + rows[:, None] * C.pitch + columns
    part = tl.full((T.rows, T.columns), 0, C.wide)
    for done in span(0, batch, T.depth):
        valid = lanes < batch - done
        grad = tl.load(tiles, valid[None, :] & (inside < width)[:, None], 0.0)
        x = tl.load(features, valid[:, None] & (columns < C.pitch), 0.0)
        part = tl.dot(grad, x, part, input_precision=C.precision, out_dtype=C.wide)
        tiles += T.depth * width
        features += T.depth * C.pitch
    return part


@device
def column_totals(sums, inside, width, row_blocks, C: tl.constexpr):
    total = tl.full((SUMS_AT_ONCE, inside.shape[0]), 0, C.wide)
    for first in span(0, row_blocks, SUMS_AT_ONCE):
        block = (tl.arange(0, SUMS_AT_ONCE) + first)[:, None]
        exists = (block < row_blocks) & (inside < width)[None, :]
        total += tl.load(sums + block * (2 * width) + inside[None, :], exists, 0.0)
    return add_up(total, 0)
