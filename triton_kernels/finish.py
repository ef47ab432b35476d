"""The last launch: the slots' share of all three gradients, and the features' normalisation.

With c = upstream * PULL, a slot gives its unit feature c (x - mu), taken in full precision.
"""

import triton
import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.language import add_up, device, span, store_rounded
from student_ext.triton_kernels.slots import add_slots, upstream_of
from student_ext.triton_kernels.tile import shared_upstream, tile_unit


@triton.jit(do_not_specialize=["splits", "batch", "classes", "offset"])
def finish(p, g, splits, batch, classes, offset, C: tl.constexpr):
    """Programs take, in this order, a block of features or of slots."""
    batch = batch.to(tl.int64)
    program = tl.program_id(0).to(tl.int64)
    row_programs = at.round_up(batch, C.whole_rows) // C.whole_rows * (g.features is not None)
    if program < row_programs:
        if g.features is not None:
            write_features(p, g, at.block(program, C.whole_rows), splits, batch, classes, offset, C)
    elif g.column_sums is not None:
        add_slots(p, g, program - row_programs, batch, classes, offset, C)


@device
def write_features(p, g, rows, splits, batch, classes, offset, C: tl.constexpr):
    valid = rows < batch
    counted = tl.load(p.record + rows * C.record + at.COUNTED, valid, 0.0) != 0
    inv_norm = tl.load(p.record + rows * C.record + at.INV_NORM, valid, 0.0)
    upstream = upstream_of(p, g, rows, counted, C)
    unit = tile_unit(p, g, C) * shared_upstream(p, g, C)
    sums = g.feature_sums + rows[:, None] * C.pitch

    along = tl.full(rows.shape, 0, C.wide)
    centre = along
    for first in range(0, C.dim, C.whole_columns):
        columns = at.columns_from(first, C.whole_columns)
        exists = counted[:, None] & (columns < C.pitch)
        total = tl.full((C.whole_rows, C.whole_columns), 0, C.wide)
        for split in span(0, splits, loop_unroll_factor=4):
            total += tl.load(sums + batch * C.pitch * split + columns, exists, 0.0)
        total *= unit
        x = at.unit_features(p, rows, counted, columns, C)
        for j in range(C.slots):
            k = tl.load(at.slot_labels(p) + rows * C.slots + j, valid, -1).to(tl.int64) - offset
            held = (k >= 0) & (k < classes)
            pull = tl.load(at.slot_field(p, rows, j, at.PULL, C), held, 0.0) * upstream
            mu = at.load_rows(p.means, k, held, columns, C)
            mu *= tl.load(at.class_field(p, k, at.MEAN_INV_NORM, classes), held, 0.0)[:, None]
            total += pull[:, None] * (x - mu)
        along += add_up(total * x, 1)
        if C.centred:
            centre += add_up(total, 1) / C.dim
        tl.debug_barrier()  # another thread may be the one that reads an entry
        tl.store(sums + columns, total, exists)

    tl.debug_barrier()
    for first in range(0, C.dim, C.whole_columns):
        columns = at.columns_from(first, C.whole_columns)
        total = tl.load(sums + columns, counted[:, None] & (columns < C.pitch), 0.0)
        x = at.unit_features(p, rows, counted, columns, C)
        total -= centre[:, None]
        grad = tl.where(counted[:, None], (total - along[:, None] * x) * inv_norm[:, None], 0.0)
        exists = valid[:, None] & (columns < C.dim)
        store_rounded(g.features + rows[:, None] * C.dim + columns, grad, exists)
