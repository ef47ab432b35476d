"""The second sweep, for weight outside the slots. The rows are settled by now.

The programs divide the work as in sweep.py.
"""

import triton
import triton.language as tl
from torch import Tensor

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.forward.sweep import SIZES, cosines, divided, own_part
from student_ext.triton_kernels.language import add_up, constant, device, greatest, span
from student_ext.triton_kernels.math import strip as strips
from student_ext.triton_kernels.math.bases import apl_spread
from student_ext.triton_kernels.math.elementary import LOWEST, at_least, exp_below
from student_ext.triton_kernels.math.sums import (
    DENSE_FIELDS,
    LARGEST,
    DenseSums,
)
from student_ext.triton_kernels.plan import Plan
from student_ext.triton_kernels.problem import Problem


def weigh(plan: Plan, p: Problem) -> Tensor:
    """The parts of DenseSums, [parts, fields, B]."""
    blocking, count, programs = divided(plan, "weigh", plan.classes, int(DENSE_FIELDS))
    parts = p.record.new_empty(count, int(DENSE_FIELDS), plan.batch)
    plan.launch(weigh_kernel, programs, blocking, p, parts, count)
    return parts


def merged(parts: Tensor) -> Tensor:
    """One part in place of several, which a rank sends to the others."""
    message = parts.sum(0)
    message[int(LARGEST)] = parts[:, int(LARGEST)].amax(0)
    return message


@triton.jit(do_not_specialize=SIZES)
def weigh_kernel(p, parts, count, batch, classes, offset, C: tl.constexpr, T: tl.constexpr):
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
