"""The last launch: the slots' share of all three gradients, and the features' normalisation.

With c = upstream * PULL, a slot gives its unit feature c (x - mu), taken in full precision.
The projection removes x again. It keeps the digits next to a mean, and would drown a short one.
"""

import triton
import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.backward.slots import (
    SLOTS,
    add_slots,
    programs_across,
    sum_runs,
    upstream_of,
)
from student_ext.triton_kernels.backward.tile import LARGEST_ENTRY, shared_upstream, tile_unit
from student_ext.triton_kernels.forward.close import sorts_slots
from student_ext.triton_kernels.language import add_up, device, span, store_rounded
from student_ext.triton_kernels.launch import ceil_div
from student_ext.triton_kernels.math.pushes import row_factors
from student_ext.triton_kernels.plan import Plan
from student_ext.triton_kernels.problem import Gradients, Problem


def finish(plan: Plan, p: Problem, g: Gradients) -> None:
    across = programs_across(plan, g)
    if across and not sorts_slots(plan):
        g = sum_runs(plan, p, g)
    programs, splits = ceil_div(plan.batch * plan.slots, int(SLOTS)) * across, 0
    if g.features is not None:
        programs += ceil_div(plan.batch, plan.config.whole_rows)
        splits = g.feature_sums.numel() // (plan.batch * plan.pitch)
    plan.launch(finish_kernel, programs, None, p, g, splits, num_warps=8, maxnreg=128)


@triton.jit(do_not_specialize=["splits", "batch", "classes", "offset"])
def finish_kernel(p, g, splits, batch, classes, offset, C: tl.constexpr):
    """Programs take, in this order, a block of features or of slots."""
    batch = batch.to(tl.int64)
    program = tl.program_id(0).to(tl.int64)
    row_programs = at.round_up(batch, C.whole_rows) // C.whole_rows * (g.features is not None)
    if program < row_programs:
        if g.features is not None:
            write_features(p, g, at.block(program, C.whole_rows), splits, batch, classes, offset, C)
    elif g.means is not None or g.dof is not None:
        add_slots(p, g, program - row_programs, batch, classes, offset, C)


@device
def write_features(p, g, rows, splits, batch, classes, offset, C: tl.constexpr):
    """The gradient loses its part along the unit row, and its average if the rows are centred."""
    counted = tl.load(p.record + rows * C.record + at.COUNTED) != 0
    sizes = (splits, batch, classes, offset)
    first_total, first_x = unit_gradient(p, g, rows, counted, 0, sizes, C)
    along, whole = add_up(first_total * first_x, 1), add_up(first_total, 1)
    for first in range(C.whole_columns, C.dim, C.whole_columns):
        total, x = unit_gradient(p, g, rows, counted, first, sizes, C)
        along += add_up(total * x, 1)
        whole += add_up(total, 1)

    lost = (along, whole / C.dim * (1 if C.centred else 0))
    store_features(p, g, rows, counted, 0, first_total, first_x, lost, batch, C)
    for first in range(C.whole_columns, C.dim, C.whole_columns):
        total, x = unit_gradient(p, g, rows, counted, first, sizes, C)
        store_features(p, g, rows, counted, first, total, x, lost, batch, C)


@device
def unit_gradient(p, g, rows, counted, first, sizes, C: tl.constexpr):
    """A block of the unit features' gradient, and of the unit features."""
    splits, batch, classes, offset = sizes
    columns, record = at.columns_from(first, C.whole_columns), p.record + rows * C.record
    exists = counted[:, None] & (columns < C.pitch)
    total = tl.full((C.whole_rows, C.whole_columns), 0, C.wide)
    for split in span(0, splits, loop_unroll_factor=4):
        own = batch * split + rows
        part = tl.load(g.feature_sums + own[:, None] * C.pitch + columns, exists, 0.0)
        if C.route == "flash":
            top = tl.load(at.part_tops(p, batch, classes) + own, counted, 0.0)
            part *= tl.exp(top - tl.load(record + at.TOP))[:, None]
        total += part
    if C.route == "general":
        total *= tile_unit(p, g, C) * shared_upstream(p, g, C)
    else:
        if C.route == "stored":
            total *= tl.load(p.terms + at.STEEPEST) * (1 / LARGEST_ENTRY)
        total *= (row_factors(g, record, rows, counted, C) * shared_upstream(p, g, C))[:, None]

    upstream = upstream_of(p, g, rows, counted, C)
    x = at.unit_features(p, rows, counted, columns, C)
    for j in range(C.slots):
        k = tl.load(at.slot_labels(p) + rows * C.slots + j, counted, -1).to(tl.int64) - offset
        held = (k >= 0) & (k < classes)
        pull = tl.load(at.slot_field(p, rows, j, at.PULL, C), held, 0.0) * upstream
        mu = at.load_rows(p.means, k, held, columns, C)
        mu *= tl.load(at.class_field(p, k, at.MEAN_INV_NORM, classes), held, 0.0)[:, None]
        short = tl.load(at.class_field(p, k, at.SHORT, classes), held, 0.0) != 0
        total += pull[:, None] * (tl.where(short[:, None], 0.0, x) - mu)
    return total, x


@device
def store_features(p, g, rows, counted, first, total, x, lost, batch, C: tl.constexpr):
    along, centre = lost
    columns = at.columns_from(first, C.whole_columns)
    inv_norm = tl.load(p.record + rows * C.record + at.INV_NORM)
    grad = (total - centre[:, None] - along[:, None] * x) * inv_norm[:, None]
    exists = (rows < batch)[:, None] & (columns < C.dim)
    entries = g.features + rows[:, None] * C.dim + columns
    store_rounded(entries, tl.where(counted[:, None], grad, 0.0), exists)
