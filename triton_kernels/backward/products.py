"""Both products of a chunk's tile G, in one launch: dx += G mu and dmu = G' x, on unit rows.

On the route "stored" the tile holds pushes in bf16, and G is a push times its row's factor. The
features' product scales each row's pushes to fp16 as it reads them, so it needs no second copy of
the means, and leaves the factor to `finish`. The means' product finds it in its other operand.
"""

import triton
import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.backward.chunks import product_blocking
from student_ext.triton_kernels.backward.slots import raw_slope
from student_ext.triton_kernels.backward.tile import LARGEST_ENTRY, shared_upstream, tile_unit
from student_ext.triton_kernels.language import (
    add_product,
    add_up,
    constant,
    copied,
    device,
    greatest,
    saturated,
    span,
    store_rounded,
    widened,
)
from student_ext.triton_kernels.launch import ceil_div
from student_ext.triton_kernels.math.strip import cut
from student_ext.triton_kernels.plan import GRAIN, Plan
from student_ext.triton_kernels.problem import Chunk, Gradients, Problem

SUMS_AT_ONCE = constant(8)


def products(plan: Plan, p: Problem, g: Gradients, chunk: Chunk) -> None:
    blocking = product_blocking(plan)
    splits = 0 if g.feature_sums is None else g.feature_sums.shape[0]
    row_blocks = 0 if g.column_sums is None else g.column_sums.shape[0]
    across, down = ceil_div(plan.pitch, blocking.columns), ceil_div(plan.batch, blocking.rows)
    programs = splits * down * across
    if row_blocks:
        blocks = ceil_div(chunk.width * GRAIN, blocking.rows)
        programs += blocks if g.means is None else blocks * across
    plan.launch(products_kernel, programs, blocking, p, g, *chunk, splits, row_blocks)


@triton.jit(
    do_not_specialize=["first", "width", "splits", "row_blocks", "batch", "classes", "offset"]
)
def products_kernel(
    p, g, first, width, splits, row_blocks, batch, classes, offset, C: tl.constexpr, T: tl.constexpr
):
    """The features' programs come first: they run long, and the means' fill the gaps."""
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
        across = ACROSS if g.means is not None else 1
        own = (program - splits * down * ACROSS).to(tl.int32)
        if g.means is not None:
            write_means(
                p, g, own // across, own % across, first, width, row_blocks, batch, classes, C, T
            )
        if g.dof is not None:  # noqa: SIM102 - one is known when compiling, the other is not
            if own % across == 0:
                inside, k, held = classes_of(own // across, first, width, classes, T)
                total = column_totals(
                    g.column_sums + at.DOF_SUM * width, inside, width, row_blocks, C
                )
                total *= shared_upstream(p, g, C)
                tl.store(g.dof + k, total * raw_slope(p, k, held, C), held)


@device
def classes_of(number, first, width, classes, T: tl.constexpr):
    """A block's places in the chunk, its classes, and which of those exist."""
    inside = at.block(number, T.rows)
    return inside, first + inside, (inside < width) & (first + inside < classes)


@device
def write_means(
    p, g, down, across, first, width, row_blocks, batch, classes, C: tl.constexpr, T: tl.constexpr
):
    """One block of the means' gradient, which has these numbers in the two directions."""
    inside, k, held = classes_of(down, first, width, classes, T)
    columns = at.block(across, T.columns)[None, :]
    in_means = held[:, None] & (columns < C.pitch)
    mu = tl.load(p.unit_means + k[:, None] * C.pitch + columns, in_means, 0.0)
    projected = 1 - tl.load(at.class_field(p, k, at.SHORT, classes), held, 0.0)
    if C.route == "stored":
        features, near = g.scaled_features, any_near(g, down, width, row_blocks, T)
    else:
        features, near = p.unit_features, 0

    # The normalisation takes out the product's share along the mean: the column sum of G * cos.
    # The sum starts from that term, since after the product each strip would wait for its means.
    along = column_totals(g.column_sums + at.ALONG * width, inside, width, row_blocks, C)
    grad = -(along * projected)[:, None] * mu.to(C.wide)
    grad = add_mean_part(grad, g.tile, features, near, inside, columns, width, batch, C, T)

    # With a zero as in `lanes`: else these would hold registers in the product's loop.
    _, k, held = classes_of(down + (first >> 62), first, width, classes, T)
    unit = tile_unit(p, g, C) * shared_upstream(p, g, C)
    inv_norm = tl.load(at.class_field(p, k, at.MEAN_INV_NORM, classes), held, 0.0)
    parts = cut(grad * (inv_norm * unit)[:, None], constant(T.strip))
    for j in tl.static_range(len(parts)):
        strip = at.block(across.to(tl.int64) * len(parts) + j, T.strip)[None, :]
        exists = held[:, None] & (strip < C.dim)
        store_rounded(g.means + k[:, None] * C.dim + strip, parts[j], exists)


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
    if C.route == "stored":  # exp(-TOP) E is at most STEEPEST
        # Both are loaded as vectors. Else the compiler would scale the pushes in another layout.
        scale = tl.load(p.record + rows * C.record + at.RESCALE, rows < batch, 0.0)
        steepest = tl.load(p.terms + at.STEEPEST + 0 * rows, rows < batch, 1.0)
        scale = tl.minimum(scale * (LARGEST_ENTRY / steepest), 3e38)
    for done in span(0, ((end - begin) * T.depth).to(tl.int32), T.depth):
        grad = tl.load(tiles, (lanes < in_tile - done)[None, :], 0.0)
        mu = tl.load(means, (lanes < in_means - done)[:, None] & (columns < C.pitch), 0.0)
        if C.route == "stored":
            grad = saturated(widened(grad) * scale[:, None])
        part = add_product(part, grad, mu, C)
        if C.route == "stored":
            part = copied(part)  # else ptxas would wait after each wgmma instruction
        tiles += T.depth
        means += T.depth * C.pitch
    sums = g.feature_sums + (split * batch + rows)[:, None] * C.pitch
    parts = cut(part, constant(T.strip))
    for j in tl.static_range(len(parts)):
        strip = at.block(number * len(parts) + j, T.strip)[None, :]
        exists = (rows < batch)[:, None] & (strip < C.pitch)
        tl.store(sums + strip, parts[j] + tl.load(sums + strip, exists & (first > 0), 0.0), exists)


@device
def add_mean_part(
    part, tile, features, near, inside, columns, width, batch, C: tl.constexpr, T: tl.constexpr
):
    """If `near` is 1, a second piece of the features follows the first, and is added too."""
    lanes = tl.arange(0, T.depth)
    rows = lanes.to(tl.int64)
    tile += rows[None, :] * width + inside[:, None]
    features += rows[:, None] * C.pitch + columns
    steps = (at.round_up(batch, T.depth) // T.depth).to(tl.int32)
    left = batch.to(tl.int32)
    for _ in span(0, steps + tl.where(near > 0, steps, 0)):
        valid = lanes < left
        grad = tl.load(tile, valid[None, :] & (inside < width)[:, None], 0.0)
        x = tl.load(features, valid[:, None] & (columns < C.pitch), 0.0)
        part = add_product(part, grad, x, C)
        # After the last row, the tile starts again, and the features go on to their second piece.
        last = left <= T.depth
        tile += tl.where(last, left - batch, T.depth) * width
        features += tl.minimum(left, T.depth).to(tl.int64) * C.pitch
        left = tl.where(last, batch, left - T.depth)
    return part


@device
def any_near(g, number, width, row_blocks, T: tl.constexpr):
    """1 if a row lies next to one of this block's means, and otherwise 0."""
    inside, near = at.block(number, T.rows), tl.full((T.rows,), 0, tl.float32)
    marks = g.column_sums + at.NEAR * width + inside
    for _ in span(0, row_blocks):
        near += tl.load(marks, inside < width, 0.0)
        marks += at.COLUMN_FIELDS * width
    return greatest((near > 0).to(tl.int32), 0)


@device
def column_totals(sums, inside, width, row_blocks, C: tl.constexpr):
    total = tl.full((SUMS_AT_ONCE, inside.shape[0]), 0, C.wide)
    for first in span(0, row_blocks, SUMS_AT_ONCE):
        block = (tl.arange(0, SUMS_AT_ONCE) + first)[:, None]
        exists = (block < row_blocks) & (inside < width)[None, :]
        total += tl.load(sums + block * (at.COLUMN_FIELDS * width) + inside[None, :], exists, 0.0)
    return add_up(total, 0)
