"""The last launch: the slots' share of all three gradients, and the features' normalisation.

With c = upstream * PULL, a slot gives its unit feature c (x - mu), and its mean
c ((mu - x) - (1 - cos) mu) / |mu|. The differences are taken in full precision.
"""

import triton
import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.density import dof_from_raw
from student_ext.triton_kernels.language import (
    add_up,
    constant,
    device,
    greatest,
    span,
    store_rounded,
)
from student_ext.triton_kernels.tile import shared_upstream, tile_unit

SLOTS, COLUMNS = constant(16), constant(128)  # the block of a program that adds slots


@triton.jit(do_not_specialize=["splits", "batch", "classes", "offset"])
def finish(p, g, order, splits, batch, classes, offset, C: tl.constexpr):
    """`order` lists the slots by class; if it is None, `close` has listed them."""
    batch = batch.to(tl.int64)
    program = tl.program_id(0).to(tl.int64)
    row_programs = at.round_up(batch, C.whole_rows) // C.whole_rows * (g.features is not None)
    if program < row_programs:
        if g.features is not None:
            write_features(p, g, at.block(program, C.whole_rows), splits, batch, classes, offset, C)
    elif g.column_sums is not None:
        by_class = at.slot_order(p, batch, C) if order is None else order
        add_slots(p, g, program - row_programs, by_class, batch * C.slots, classes, offset, C)


@device
def upstream_of(p, g, rows, wanted, C: tl.constexpr):
    if C.reduction == "none":
        return tl.load(g.upstream + rows, wanted, 0.0)
    else:
        return tl.where(wanted, shared_upstream(p, g, C), 0.0)


@device
def mean_inv_norms(p, k, held, classes):
    padded = at.round_up(classes, at.CLASS_BLOCK)
    return tl.load(p.terms + at.HEAD + at.MEAN_INV_NORM * padded + k, held, 0.0)


@device
def write_features(p, g, rows, splits, batch, classes, offset, C: tl.constexpr):
    valid = rows < batch
    counted = tl.load(p.record + rows * C.record + at.COUNTED, valid, 0.0) != 0
    inv_norm = tl.load(p.record + rows * C.record + at.INV_NORM, valid, 0.0)
    upstream = upstream_of(p, g, rows, counted, C)
    unit = tile_unit(p, g, C) * shared_upstream(p, g, C)
    sums = g.feature_sums + rows[:, None] * C.pitch

    along = tl.full(rows.shape, 0, C.wide)
    for first in range(0, C.dim, C.whole_columns):
        columns = at.columns_from(first, C.whole_columns)
        exists = counted[:, None] & (columns < C.pitch)
        total = tl.full((C.whole_rows, C.whole_columns), 0, C.wide)
        for split in span(0, splits, loop_unroll_factor=4):
            total += tl.load(sums + batch * C.pitch * split + columns, exists, 0.0)
        total *= unit
        x = at.load_rows(p.features, rows, counted, columns, C) * inv_norm[:, None]
        for j in range(C.slots):
            k = tl.load(at.slot_labels(p) + rows * C.slots + j, valid, -1).to(tl.int64) - offset
            held = (k >= 0) & (k < classes)
            pull = tl.load(at.slot_field(p, rows, j, at.PULL, C), held, 0.0) * upstream
            mu = at.load_rows(p.means, k, held, columns, C)
            total += pull[:, None] * (x - mu * mean_inv_norms(p, k, held, classes)[:, None])
        along += add_up(total * x, 1)
        tl.debug_barrier()  # another thread may be the one that reads an entry
        tl.store(sums + columns, total, exists)

    tl.debug_barrier()
    for first in range(0, C.dim, C.whole_columns):
        columns = at.columns_from(first, C.whole_columns)
        total = tl.load(sums + columns, counted[:, None] & (columns < C.pitch), 0.0)
        x = at.load_rows(p.features, rows, counted, columns, C) * inv_norm[:, None]
        grad = tl.where(counted[:, None], (total - along[:, None] * x) * inv_norm[:, None], 0.0)
        exists = valid[:, None] & (columns < C.dim)
        store_rounded(g.features + rows[:, None] * C.dim + columns, grad, exists)


@device
def sorted_slots(p, by_class, places, slots, offset):
    """The slots at `places` of the list, and their classes as counted on this rank."""
    exists = (places >= 0) & (places < slots)
    slot = tl.load(by_class + places, exists, 0).to(tl.int64)
    return slot, tl.load(at.slot_labels(p) + slot, exists, -1).to(tl.int64) - offset


@device
def add_slots(p, g, program, by_class, slots, classes, offset, C: tl.constexpr):
    """A class belongs to the program that has its first slot, and is written once, by that one."""
    ACROSS: tl.constexpr = (C.dim + COLUMNS - 1) // COLUMNS if g.means is not None else 1
    places = at.block(program // ACROSS, SLOTS)
    columns = at.block(program % ACROSS, COLUMNS)[None, :]
    slot, k = sorted_slots(p, by_class, places, slots, offset)
    _, before = sorted_slots(p, by_class, places - 1, slots, offset)
    owned = (k >= 0) & (k < classes) & (k != before)
    last = greatest(tl.where(owned, k, -1), 0)

    mean_total = tl.full((SLOTS, COLUMNS), 0, C.wide)
    dof_total = tl.full((SLOTS,), 0, C.wide)
    theirs = k
    going = last >= 0
    while going:
        held = (theirs >= 0) & (theirs <= last)
        member = owned[:, None] & (k[:, None] == theirs[None, :])
        rows, j = slot // C.slots, slot % C.slots
        upstream = upstream_of(p, g, rows, held, C)
        if g.dof is not None:
            dof_grad = tl.load(at.slot_field(p, rows, j, at.DOF_GRAD, C), held, 0.0) * upstream
            dof_total += add_up(tl.where(member, dof_grad[None, :], 0.0), 1)
        if g.means is not None:
            shares = mean_shares(p, rows, j, theirs, held, columns, classes, C) * upstream[:, None]
            mean_total = tl.dot(
                member.to(C.wide), shares, mean_total, input_precision=C.precision, out_dtype=C.wide
            )
        places += SLOTS
        slot, theirs = sorted_slots(p, by_class, places, slots, offset)
        going = greatest((theirs == last).to(tl.int32), 0) > 0

    if g.means is not None:
        mean_total += at.load_rows(g.means, k, owned, columns, C)
        tl.debug_barrier()
        exists = owned[:, None] & (columns < C.dim)
        store_rounded(g.means + k[:, None] * C.dim + columns, mean_total, exists)
    if g.dof is not None:
        owned &= program % ACROSS == 0
        _, slope = dof_from_raw(tl.load(p.dof + k, owned, 1.0), C)
        dof_total = tl.load(g.dof + k, owned, 0.0) + dof_total * slope
        tl.debug_barrier()
        tl.store(g.dof + k, dof_total, owned)


@device
def mean_shares(p, rows, j, k, held, columns, classes, C: tl.constexpr):
    scale = at.read_numbers(p, C).scale
    inv_norm = mean_inv_norms(p, k, held, classes)
    feature_inv_norm = tl.load(p.record + rows * C.record + at.INV_NORM, held, 0.0)
    gap = tl.load(at.slot_field(p, rows, j, at.DISTANCE, C), held, 0.0) / scale
    pull = tl.load(at.slot_field(p, rows, j, at.PULL, C), held, 0.0) * inv_norm
    mu = at.load_rows(p.means, k, held, columns, C) * inv_norm[:, None]
    x = at.load_rows(p.features, rows, held, columns, C) * feature_inv_norm[:, None]
    return pull[:, None] * ((mu - x) - gap[:, None] * mu)
