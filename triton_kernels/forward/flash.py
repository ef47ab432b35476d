"""The forward pass of the route "flash": each row's sum of f, and of E mu.

This is attention's loop. The sum of E mu is the features' gradient but for one number a row,
which `finish` applies. The programs divide the work as in sweep.py.
"""

import triton
import triton.language as tl
from torch import Tensor

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.forward.sweep import SIZES, own_part
from student_ext.triton_kernels.language import (
    add_up,
    any_bits,
    copied,
    device,
    rough_log2,
    span,
    unpaired,
)
from student_ext.triton_kernels.launch import ceil_div
from student_ext.triton_kernels.math import flash, pushes
from student_ext.triton_kernels.math import strip as strips
from student_ext.triton_kernels.math.elementary import LOWEST
from student_ext.triton_kernels.math.sums import MOMENT
from student_ext.triton_kernels.plan import Plan
from student_ext.triton_kernels.problem import Problem


def flash_rows(plan: Plan, p: Problem) -> Tensor:
    """The parts of the rows' sums. It also fills `p.kept` and the `part_tops`."""
    blocking, count = plan.blocking("flash_rows"), plan.flash_parts
    parts = p.record.new_empty(count, int(MOMENT) + 1, plan.batch)
    programs = count * ceil_div(plan.batch, blocking.rows)
    plan.launch(flash_rows_kernel, programs, blocking, p, parts, count)
    return parts


@triton.jit(do_not_specialize=SIZES)
def flash_rows_kernel(p, parts, count, batch, classes, offset, C: tl.constexpr, T: tl.constexpr):
    batch = batch.to(tl.int64)
    part, start, rows = own_part(p, batch, C, T)
    features = flash.whole_units(p.unit_features, start, T.rows, C)
    marks = mark_slots(rows, part, count, offset, C, T)
    reference = tl.full((T.rows,), LOWEST / 2, tl.float32)
    total = tl.full((T.rows, flash.PARTIAL_SUMS), 0, tl.float32)
    pushed = tl.full((T.rows, C.padded), 0, tl.float32)
    tiles, step = at.round_up(classes, T.columns) // T.columns, tl.full((), 0, tl.int32)
    tl.assume(part < tiles)  # a path around the loop would cost registers inside it
    for number in span(part, tiles, count):
        column = tl.cast(number, tl.int64) * T.columns
        lean = strips.extreme(p, column, classes) == 0
        means = flash.whole_units(p.unit_means, column, T.columns, C)
        origin, tilt = read_pairs(p, number, at.LINE, classes, T)
        height, decay = read_pairs(p, number, at.POWER_LAW, classes, T)
        # Triton 3.6 fails to pipeline a product that only branches use.
        cos = copied(tl.dot(features, tl.trans(means)))
        if lean:
            ratio = origin - tilt * cos  # f / E
            log2_e = height + decay * rough_log2(ratio)
        else:
            curves = pushes.derive_curves(p, column, classes, offset, T.columns, 1)
            gaps = pushes.gaps_of(cos, rows, curves, False)
            log2_e, ratio = pushes.log2_push(gaps, curves), gaps.y * curves.inv_slope
        if flash.is_marked(marks, step):
            columns = strips.read_columns(p, column, 0, classes, offset, T.columns, 1)
            log2_e = tl.where(strips.is_slot(rows, columns, C), LOWEST, log2_e)
        step += 1
        push, reference, total, pushed = flash.under_reference(log2_e, reference, total, pushed)
        total = flash.add_weighted(total, push, ratio)
        if p.kept is not None:
            pushed = tl.dot(push.to(tl.float16), means, pushed)

    total = add_up(total, 1)
    own = start + tl.arange(0, T.rows)
    sums = parts + part * (MOMENT + 1) * batch + own
    top = pushes.store_total(sums, total, reference, own < batch, batch, C)
    if p.kept is not None:
        tl.store(at.part_tops(p, batch, classes) + part * batch + own, top, own < batch)
        pieces = strips.cut(pushed * tl.where(total == 0, 0.0, 1 / total)[:, None], flash.STRIP)
        WIDTH: tl.constexpr = C.padded // len(pieces)
        for j in tl.static_range(len(pieces)):
            columns = at.columns_from(j * WIDTH, WIDTH)
            entries = p.kept + (part * batch + own)[:, None] * C.pitch + columns
            tl.store(entries, pieces[j], (own < batch)[:, None] & (columns < C.pitch))


@device
def read_pairs(p, number, FIELD: tl.constexpr, classes, T: tl.constexpr):
    pairs = tl.load(at.class_pairs(p, at.block(number, T.columns), FIELD, classes))
    return unpaired(pairs[None, :], tl.float32)


@device
def mark_slots(rows, part, count, offset, C: tl.constexpr, T: tl.constexpr):
    """The marks of the steps in which this part meets a slot of these rows."""
    marks = tl.full((T.rows,), 0, tl.int32)
    for j in range(C.slots):
        k = tl.load(at.integers(rows.record + (at.ROW_FIELDS + at.LABEL * C.slots) + j)) - offset
        number = k // T.columns
        marks |= flash.marks_of(number // count, (k >= 0) & (number % count == part))
    return any_bits(marks)
