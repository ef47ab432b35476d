"""A sweep without labels that keeps each row's largest z, and the logarithm of its sum of exp z.

The programs divide the work as in sweep.py. Each leaves its own best, in no order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.forward.sweep import SIZES, cosines, divided, own_part
from student_ext.triton_kernels.language import add_up, device, greatest, least, span
from student_ext.triton_kernels.math import strip as strips
from student_ext.triton_kernels.math.elementary import LOWEST
from student_ext.triton_kernels.plan import Plan
from student_ext.triton_kernels.problem import Problem

MOST_BEST = 16


def find_best(plan: Plan, p: Problem, k: int) -> tuple[Tensor, Tensor, Tensor]:
    places = max(1 << (k - 1).bit_length(), 2)
    blocking, count, programs = divided(plan, "best", plan.classes, 3 * places + 1)
    z, logs = p.record.new_empty(plan.batch, count * places), p.record.new_empty(plan.batch, count)
    classes = torch.empty_like(z, dtype=torch.int64)
    plan.launch(find_best_kernel, programs, blocking, p, (z, classes, logs), places, count)
    z, chosen = z.topk(k)
    return z, classes.gather(1, chosen), logs.logsumexp(1)


@triton.jit(do_not_specialize=SIZES)
def find_best_kernel(
    p, out, PLACES: tl.constexpr, count, batch, classes, offset, C: tl.constexpr, T: tl.constexpr
):
    """`out` is z and the classes, [B, count, PLACES] each, and the logarithms, [B, count]."""
    spec = at.read_numbers(p, C)
    batch = batch.to(tl.int64)
    part, start, rows = own_part(p, batch, C, T)
    place = tl.arange(0, PLACES)[None, :]
    best_z = tl.full((T.rows, PLACES), LOWEST, C.wide)
    best_class = tl.broadcast_to(tl.minimum(place, classes - 1), best_z.shape)  # for a row of NaN
    top = tl.full((T.rows,), LOWEST, C.wide)
    partition = tl.full((T.rows,), 0, C.wide)
    for number in span(part, at.round_up(classes, T.columns) // T.columns, count):
        column = tl.cast(number, tl.int64) * T.columns
        cos = cosines(p, start, column, C, T)
        columns = strips.read_columns(p, column, 0, classes, offset, T.columns, 1)
        z = strips.density(p, cos, rows, columns, classes, spec, C, False, False).z
        largest = greatest(z, 1)
        before, top = top, tl.maximum(top, largest)
        partition = partition * tl.exp(before - top) + add_up(tl.exp(z - top[:, None]), 1)
        best_z, best_class = insert(best_z, best_class, z, largest, columns.label, place)

    own = start + tl.arange(0, T.rows)
    index, valid = own * count + part, own < batch
    tl.store(out[0] + index[:, None] * PLACES + place, best_z, valid[:, None])
    tl.store(out[1] + index[:, None] * PLACES + place, best_class.to(tl.int64), valid[:, None])
    tl.store(out[2] + index, top + tl.log(partition), valid)


@device
def insert(best_z, best_class, z, largest, label, place):
    """Each round moves a row's largest z to the place of its worst, until no row gains by that."""
    worst = least(best_z, 1)
    while greatest((largest > worst).to(tl.int32), 0) > 0:
        found = least(tl.where(z == largest[:, None], label, at.NO_CLASS), 1)[:, None]
        free = least(tl.where(best_z == worst[:, None], place, at.NO_CLASS), 1)[:, None]
        takes = (place == free) & (largest > worst)[:, None]
        best_z = tl.where(takes, largest[:, None], best_z)
        best_class = tl.where(takes, found, best_class)
        z = tl.where(label == found, LOWEST, z)
        largest, worst = greatest(z, 1), least(best_z, 1)
    return best_z, best_class
