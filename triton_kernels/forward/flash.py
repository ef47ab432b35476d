"""The forward pass of the route "flash": each row's sum of f, and of E mu.

This is attention's loop. The pushes go from the first product to the second in registers, in fp16
under a running maximum. The sum of E mu is the features' gradient but for one number a row, which
`finish` applies. The programs divide the work as in sweep.py.
"""

import triton
import triton.language as tl
from torch import Tensor

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.forward.sweep import SIZES, own_part
from student_ext.triton_kernels.language import add_up, before_branch, greatest, span
from student_ext.triton_kernels.launch import ceil_div
from student_ext.triton_kernels.math import pushes
from student_ext.triton_kernels.math import strip as strips
from student_ext.triton_kernels.math.elementary import LOWEST
from student_ext.triton_kernels.math.pushes import HEADROOM
from student_ext.triton_kernels.math.sums import MOMENT
from student_ext.triton_kernels.plan import Plan
from student_ext.triton_kernels.problem import Problem


def flash_rows(plan: Plan, p: Problem) -> Tensor:
    """The parts of the rows' sums. It also fills `p.feature_sums` and `p.feature_tops`."""
    blocking, count = plan.blocking("flash_rows"), plan.flash_parts
    parts = p.record.new_empty(count, int(MOMENT) + 1, plan.batch)
    programs = count * ceil_div(plan.batch, blocking.rows)
    plan.launch(flash_rows_kernel, programs, blocking, p, parts, count)
    return parts


@triton.jit(do_not_specialize=SIZES)
def flash_rows_kernel(p, parts, count, batch, classes, offset, C: tl.constexpr, T: tl.constexpr):
    batch = batch.to(tl.int64)
    part, start, rows = own_part(p, batch, C, T)
    features = pushes.whole_units(p.unit_features, start, T.rows, C)
    reference = tl.full((T.rows,), LOWEST / 2, tl.float32)  # both sums are over 2^reference
    total = tl.full((T.rows,), 0, tl.float32)
    pushed = tl.full((T.rows, C.padded), 0, tl.float32)
    for number in span(part, at.round_up(classes, T.columns) // T.columns, count):
        column = tl.cast(number, tl.int64) * T.columns
        lean = strips.is_lean(p, column, classes, T)
        means = pushes.whole_units(p.unit_means, column, T.columns, C)
        curves = pushes.read_curves(p, column, 0, classes, offset, T.columns, 1)
        cos = before_branch(tl.dot(features, tl.trans(means)))
        if lean:
            gaps = pushes.gaps_of(cos, rows, curves, True)
        else:
            gaps = pushes.gaps_of(cos, rows, curves, False)
        log2_e = tl.where(strips.is_slot(rows, curves, C), LOWEST, pushes.log2_push(gaps, curves))
        before, reference = reference, tl.maximum(reference, greatest(log2_e, 1) - HEADROOM)
        shrink = tl.exp2(before - reference)
        push = tl.exp2(log2_e - reference[:, None])
        total = total * shrink + add_up(push * (gaps.y * curves.inv_slope), 1)
        if p.feature_sums is not None:
            pushed = tl.dot(push.to(tl.float16), means, pushed * shrink[:, None])

    own = start + tl.arange(0, T.rows)
    sums = parts + part * (MOMENT + 1) * batch + own
    top = pushes.store_total(sums, total, reference, own < batch, batch, C)
    if p.feature_sums is not None:
        tl.store(p.feature_tops + part * batch + own, top, own < batch)
        columns = tl.arange(0, C.padded)[None, :]
        entries = p.feature_sums + (part * batch + own)[:, None] * C.pitch + columns
        pushed *= tl.where(total == 0, 0.0, 1 / total)[:, None]
        tl.store(entries, pushed, (own < batch)[:, None] & (columns < C.pitch))
