"""AdamW on the rows that a sparse gradient names, as `update` in row_adam.py.

A row belongs to the program that has its first place in the sorted list. That program adds up the
places that follow, and walks the row's whole width, so that it alone reads and counts the step.
"""

import math

import triton
import triton.language as tl

from student_ext.backends.interface import Adam, Rows
from student_ext.triton_kernels.language import greatest, span
from student_ext.triton_kernels.launch import ceil_div, on_device
from student_ext.triton_kernels.math.elementary import expm1
from student_ext.triton_kernels.problem import block, columns_from

_ENTRIES = 1024  # that a program updates at a time


def adam(rows: Rows, adam: Adam) -> None:
    count, width = len(rows.rows), math.prod(rows.parameter.shape[1:])
    if count == 0 or width == 0:
        return
    columns = min(1 << (width - 1).bit_length(), _ENTRIES)
    places = _ENTRIES // columns
    # 1 - beta and ln beta are taken here, since a float32 beta near 1 would lose their digits.
    rates = (1 - beta for beta in adam[:2])
    logs = (math.log(beta) if beta else -math.inf for beta in adam[:2])
    numbers = map(float, (*rates, *logs, adam.eps, adam.weight_decay))
    with on_device(rows.parameter.device):
        adam_kernel[(ceil_div(count, places),)](*rows, *numbers, count, width, places, columns)


@triton.jit(do_not_specialize=["count"])
def adam_kernel(
    parameter, exp_avg, exp_avg_sq, step, values, rows, order, lr,
    rate1: tl.float64, rate2: tl.float64, log_beta1: tl.float64, log_beta2: tl.float64,
    eps: tl.float64, weight_decay: tl.float64,
    count, WIDTH: tl.constexpr, PLACES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    wide: tl.constexpr = parameter.dtype.element_ty
    place = block(tl.program_id(0), PLACES)
    row = tl.load(rows + place, place < count, -1).to(tl.int64)
    leads = (place < count) & (row != tl.load(rows + place - 1, (place < count) & (place > 0), -1))
    updates = tl.load(step + row, leads, 0.0) + 1
    rate = tl.load(lr)
    decay = 1 - rate * tl.full((), weight_decay, wide)
    step_size = rate / -expm1(updates.to(wide) * tl.full((), log_beta1, wide), False)
    unbias = 1 / tl.sqrt(-expm1(updates.to(wide) * tl.full((), log_beta2, wide), False))

    for first in span(0, WIDTH, COLUMNS):
        columns = columns_from(first, COLUMNS)
        grad = tl.full((PLACES, COLUMNS), 0, wide)
        later, same = place, leads
        while greatest(same.to(tl.int32), 0) > 0:
            source = tl.load(order + later, same, 0)[:, None] * WIDTH + columns
            grad += tl.load(values + source, same[:, None] & (columns < WIDTH), 0.0)
            later += 1
            same &= tl.load(rows + later, same & (later < count), -1) == row

        entry, exists = row[:, None] * WIDTH + columns, leads[:, None] & (columns < WIDTH)
        mean = tl.load(exp_avg + entry, exists, 0.0)
        square = tl.load(exp_avg_sq + entry, exists, 0.0)
        value = tl.load(parameter + entry, exists, 0.0)
        mean += tl.full((), rate1, wide) * (grad - mean)
        square += tl.full((), rate2, wide) * (grad * grad - square)
        spread = tl.sqrt(square) * unbias[:, None] + tl.full((), eps, wide)
        tl.store(exp_avg + entry, mean, exists)
        tl.store(exp_avg_sq + entry, square, exists)
        tl.store(parameter + entry, value * decay - step_size[:, None] * mean / spread, exists)
    tl.debug_barrier()  # other threads have read the step too
    tl.store(step + row, updates, leads)
