"""The backward pass of the route "flash": the rest's share of the gradients of the means and of n.

A program owns a block of classes and walks the rows. G goes from the first product to the second
in registers, in fp16 under a scale for each class, so a rare class keeps as many digits as any.
"""

import triton
import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.backward.slots import raw_slope
from student_ext.triton_kernels.backward.tile import shared_upstream
from student_ext.triton_kernels.language import (
    add_up,
    before_branch,
    constant,
    device,
    greatest,
    span,
    store_rounded,
)
from student_ext.triton_kernels.launch import ceil_div
from student_ext.triton_kernels.math import pushes
from student_ext.triton_kernels.math import strip as strips
from student_ext.triton_kernels.math.elementary import LN2, LOWEST
from student_ext.triton_kernels.math.pushes import HEADROOM
from student_ext.triton_kernels.plan import Plan
from student_ext.triton_kernels.problem import Gradients, Problem

STRIP = constant(64)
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
    program = tl.program_id(0).to(tl.int64)
    column, split = program // splits * T.columns, program % splits
    pushed, unit, dof_sum = walk_rows(p, g, column, split, splits, batch, classes, offset, C, T)
    k, upstream = at.block(program // splits, T.columns), shared_upstream(p, g, C)
    held = k < classes
    if g.dof is not None:
        dof_sum *= tl.load(at.class_field(p, k, at.INV_SLOPE, classes))
        tl.store(g.dof + split * classes + k, dof_sum * upstream * raw_slope(p, k, held, C), held)
    if g.means is not None:
        write_means(p, g.means + split * classes * C.dim, k, pushed, unit, upstream, classes, C)


@device
def write_means(p, out, k, pushed, unit, upstream, classes, C: tl.constexpr):
    """Through the normalisation. It goes strip by strip, as whole rows would spill registers."""
    held, pieces = k < classes, strips.cut(pushed, STRIP)
    WIDTH: tl.constexpr = C.padded // len(pieces)
    along = tl.full(k.shape, 0, tl.float32)
    for j in tl.static_range(len(pieces)):
        along += add_up(pieces[j] * unit_strip(p, k, at.columns_from(j * WIDTH, WIDTH), C), 1)
    along *= 1 - tl.load(at.class_field(p, k, at.SHORT, classes), held, 0.0)
    factor = tl.load(at.class_field(p, k, at.MEAN_INV_NORM, classes)) * upstream
    for j in tl.static_range(len(pieces)):
        columns = at.columns_from(j * WIDTH, WIDTH)
        grad = (pieces[j] - along[:, None] * unit_strip(p, k, columns, C)) * unit[:, None]
        exists = held[:, None] & (columns < C.dim)
        store_rounded(out + k[:, None] * C.dim + columns, grad * factor[:, None], exists)


@device
def unit_strip(p, k, columns, C: tl.constexpr):
    return tl.load(p.unit_means + k[:, None] * C.pitch + columns, columns < C.pitch, 0.0).to(
        tl.float32
    )


@device
def walk_rows(
    p, g, column, split, splits, batch, classes, offset, C: tl.constexpr, T: tl.constexpr
):
    """Each class's sum of G x over its unit, that unit, and its sum of G * dof_term."""
    lean = strips.is_lean(p, column, classes, T)
    means = pushes.whole_units(p.unit_means, column, T.columns, C)
    curves = pushes.read_curves(p, column, 0, classes, offset, T.columns, 0)
    pushed = tl.full((T.columns, C.padded), 0, tl.float32)
    unit = tl.full((T.columns,), 2.0**-126, tl.float32)  # a power of two, so it scales exactly
    dof_sum = tl.full((T.columns,), 0, tl.float32)
    for number in span(split, at.round_up(batch, T.rows) // T.rows, splits):
        start = tl.cast(number, tl.int64) * T.rows
        features = pushes.whole_units(p.unit_features, start, T.rows, C)
        rows = strips.read_rows(p, start, 0, batch, T.rows, 1, C)
        own = start + tl.arange(0, T.rows)
        factor = pushes.row_factors(g, rows.record, own, own < batch, C)
        shift = strips.field(rows, at.TOP) * (-1 / LN2)
        shift = tl.where(strips.is_slot(rows, curves, C), LOWEST, shift)
        cos = before_branch(tl.dot(means, tl.trans(features)))
        if lean:
            grad, more = differentiate(cos, rows, shift, factor, curves, C, True)
        else:
            grad, more = differentiate(cos, rows, shift, factor, curves, C, False)
        if g.dof is not None:
            dof_sum += more
        if g.means is not None:
            wanted = power_below(greatest(tl.abs(grad), 1) * 2.0**-HEADROOM)
            before, unit = unit, tl.maximum(unit, wanted)
            per_unit = inverse_power(unit)
            pushed *= (before * per_unit)[:, None]
            pushed = tl.dot((grad * per_unit[:, None]).to(tl.float16), features, pushed)
    return pushed, unit, dof_sum


@device
def differentiate(cos, rows, shift, factor, curves, C: tl.constexpr, LEAN: tl.constexpr):
    """G, and each class's sum of G * dof_term."""
    gaps = pushes.gaps_of(cos, rows, curves, LEAN)
    grad = tl.exp2(pushes.log2_push(gaps, curves) + shift) * factor[None, :]
    return grad, add_up(grad * pushes.dof_term(gaps, curves, C, LEAN), 1)


@device
def power_below(x):
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@device
def inverse_power(x):
    return (0x7F000000 - x.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
