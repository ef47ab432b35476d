"""The backward pass of the route "flash": the rest's share of the gradients of the means and of n.

A program owns a block of classes and walks the rows. Each class has a reference of its own, so a
rare one keeps as many digits as any.
"""

import triton
import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.backward.slots import raw_slope
from student_ext.triton_kernels.backward.tile import shared_upstream
from student_ext.triton_kernels.language import (
    add_up,
    any_bits,
    constant,
    copied,
    device,
    paired,
    rough_log2,
    span,
    store_rounded,
    unpaired,
)
from student_ext.triton_kernels.launch import ceil_div
from student_ext.triton_kernels.math import flash, pushes
from student_ext.triton_kernels.math import strip as strips
from student_ext.triton_kernels.math.elementary import LOWEST
from student_ext.triton_kernels.plan import Plan
from student_ext.triton_kernels.problem import Gradients, Problem

AT_ONCE = constant(512)
SHORTEST_SPLIT = 2048  # rows. A shorter walk would not repay torch's launches


def flash_classes(plan: Plan, p: Problem, g: Gradients) -> None:
    """With few classes and many rows, the rows are split too, and torch adds up the parts."""
    blocking = plan.blocking("flash_classes")
    blocks = ceil_div(plan.classes, blocking.columns)
    room = plan.spec.workspace // (2 * plan.classes * (plan.dim + 1) * plan.wide.itemsize)
    splits = max(min(plan.chip.processors // blocks, plan.batch // SHORTEST_SPLIT, room), 1)
    if splits == 1:
        return plan.launch(flash_classes_kernel, blocks, blocking, p, g, 1)
    means, dof = (x if x is None else p.record.new_empty(splits, *x.shape) for x in g[2:4])
    parts = g._replace(means=means, dof=dof)
    plan.launch(flash_classes_kernel, blocks * splits, blocking, p, parts, splits)
    for whole, part in ((g.means, means), (g.dof, dof)):
        if part is not None:
            whole.copy_(part.sum(0))


@triton.jit(do_not_specialize=["splits", "batch", "classes", "offset"])
def flash_classes_kernel(p, g, splits, batch, classes, offset, C: tl.constexpr, T: tl.constexpr):
    column = (tl.program_id(0) // splits).to(tl.int64) * T.columns
    split = (tl.program_id(0) % splits).to(tl.int64)
    steps = at.round_up(batch, T.rows) // T.rows
    walk = (column, steps * split // splits, steps * (split + 1) // splits, batch, classes, offset)
    pushed, reference, dof_sum = walk_rows(p, g, walk, C, T)
    column += column >> 62  # as in `lanes`: else what follows would hold registers in the loop
    unit, dof_unit = units_of(p, reference, column, classes, offset, C, T)
    k, upstream = column + tl.arange(0, T.columns), shared_upstream(p, g, C)
    held = k < classes
    if g.dof is not None:
        dof_sum = dof_sum * dof_unit * unit
        tl.store(g.dof + split * classes + k, dof_sum * upstream * raw_slope(p, k, held, C), held)
    if g.means is not None:
        write_means(p, g.means + split * classes * C.dim, k, pushed, unit * upstream, classes, C)


@device
def write_means(p, out, k, pushed, unit, classes, C: tl.constexpr):
    """Stores the means' gradient, which goes through the normalisation first."""
    held, pieces = k < classes, strips.cut(pushed, flash.STRIP)
    WIDTH: tl.constexpr = C.padded // len(pieces)
    along = tl.full(k.shape, 0, tl.float32)
    for j in tl.static_range(len(pieces)):
        along += add_up(pieces[j] * unit_strip(p, out, k, j, WIDTH, C), 1)
    along *= 1 - tl.load(at.class_field(p, k, at.SHORT, classes), held, 0.0)
    factor = tl.load(at.class_field(p, k, at.MEAN_INV_NORM, classes)) * unit
    for j in tl.static_range(len(pieces)):
        columns = at.columns_from(j * WIDTH, WIDTH)
        grad = pieces[j] - along[:, None] * unit_strip(p, out, k, j, WIDTH, C)
        exists = held[:, None] & (columns < C.dim)
        store_rounded(out + k[:, None] * C.dim + columns, grad * factor[:, None], exists)


@device
def unit_strip(p, out, k, j, WIDTH: tl.constexpr, C: tl.constexpr):
    """A thread reads as many neighbours as it will write to `out`, so both have one layout."""
    NEIGHBOURS: tl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    columns = at.columns_from(j * WIDTH, WIDTH)
    entries = tl.max_contiguous(p.unit_means + k[:, None] * C.pitch + columns, (1, NEIGHBOURS))
    return tl.load(entries, columns < C.pitch, 0.0).to(tl.float32)


@device
def walk_rows(p, g, walk, C: tl.constexpr, T: tl.constexpr):
    """Each class's sum of G x, its reference, and its sum of G * dof_term."""
    column, begin, end, batch, classes, offset = walk
    lean = strips.extreme(p, column, classes) == 0
    means = flash.whole_units(p.unit_means, column, T.columns, C)
    curves = pushes.derive_curves(p, column, classes, offset, T.columns, 0)
    line, lift, _ = pushes.dof_line(curves, C)
    slotted, signed = mark_rows(p, g, walk, C, T)
    reference = tl.full((T.columns,), LOWEST / 2, tl.float32)
    dof_sum = tl.full((T.columns, flash.PARTIAL_SUMS), 0, tl.float32)
    pushed = tl.full((T.columns, C.padded), 0, tl.float32)
    tl.assume(begin < end)  # a path around the loop would cost registers inside it
    for step in span(begin, end):
        start, own = tl.cast(step, tl.int64) * T.rows, at.block(step, T.rows)
        features = flash.whole_units(p.unit_features, start, T.rows, C)
        level = read_levels(p, g, own, batch, classes, C)[None, :]
        # Triton 3.6 fails to pipeline a product that only branches use.
        cos = copied(tl.dot(means, tl.trans(features)))
        if lean:
            y = line.origin - line.tilt * cos
            log2_y = rough_log2(y)
            weight = y * log2_y + lift
        else:
            rows = strips.read_rows(p, start, 0, batch, T.rows, 1, C)
            gaps = pushes.gaps_of(cos, rows, curves, False)
            log2_y, weight = gaps.log2_y, pushes.dof_term(gaps, curves, C)
        log2_g = level + curves.decay * log2_y  # less the class's height
        if flash.is_marked(slotted, step):
            rows = strips.read_rows(p, start, 0, batch, T.rows, 1, C)
            log2_g = tl.where(strips.is_slot(rows, curves, C), LOWEST, log2_g)
        grad, reference, dof_sum, pushed = flash.under_reference(log2_g, reference, dof_sum, pushed)
        if flash.is_marked(signed, step):
            grad *= tl.where(is_negative(p, g, own, batch, C), -1.0, 1.0)[None, :]
        if g.dof is not None:
            dof_sum = flash.add_weighted(dof_sum, grad, weight)
        if g.means is not None:
            pushed = tl.dot(grad.to(tl.float16), features, pushed)
    return pushed, reference, add_up(dof_sum, 1)


@device
def units_of(p, reference, column, classes, offset, C: tl.constexpr, T: tl.constexpr):
    """What 1 stands for in the sums of `walk_rows`, and a further factor for that of n."""
    lean = strips.extreme(p, column, classes) == 0
    curves = pushes.derive_curves(p, column, classes, offset, T.columns, 0)
    line, _, dof_unit = pushes.dof_line(curves, C)
    unit = tl.exp2(reference + add_up(tl.where(lean, line.height, curves.height), 1))
    return unit, add_up(tl.where(lean, dof_unit, 1.0) * curves.inv_slope, 1)


@device
def mark_rows(p, g, walk, C: tl.constexpr, T: tl.constexpr):
    """The marks of the steps that have a slot in this block, and of those with a negative G."""
    column, begin, end, batch, _, offset = walk
    marks, stop = tl.full((AT_ONCE,), 0, tl.int64), tl.minimum(end * T.rows, batch)
    for first in span(begin * T.rows, stop, AT_ONCE):
        rows = tl.minimum(first + tl.arange(0, AT_ONCE), stop - 1)
        slotted = tl.full((AT_ONCE,), 0, tl.int1)
        for j in tl.static_range(constant(C.slots)):
            k = tl.load(at.slot_labels(p) + rows * C.slots + j) - (column + offset).to(tl.int32)
            slotted |= (k >= 0) & (k < T.columns)
        steps = rows.to(tl.int32) // T.rows
        signed = is_negative(p, g, rows, batch, C)
        marks |= paired(flash.marks_of(steps, slotted), flash.marks_of(steps, signed))
    return unpaired(any_bits(marks), tl.int32)


@device
def is_negative(p, g, rows, batch, C: tl.constexpr):
    valid = rows.to(tl.int32) < batch  # a comparison in 64 bits would spill registers
    return pushes.row_factors(g, p.record + rows * C.record, rows, valid, C) < 0


@device
def read_levels(p, g, rows, batch, classes, C: tl.constexpr):
    """log2 |G / E|. A shared upstream gradient is left out."""
    level = tl.load(at.row_levels(p, classes) + rows)
    if C.reduction == "none":  # an ignored row's upstream may be NaN
        size = rough_log2(tl.abs(tl.load(g.upstream + rows, rows < batch, 0.0)))
        level = tl.where(level == LOWEST, LOWEST, level + size)
    return level
