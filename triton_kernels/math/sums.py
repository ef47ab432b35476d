"""What a sweep over some of a row's columns leaves behind. Sums merge across tiles and ranks.

In memory they lie as [parts, fields, B].
"""

from typing import Any, NamedTuple

import triton.language as tl

from student_ext.triton_kernels.language import add_up, constant, device, greatest, least, span
from student_ext.triton_kernels.math.elementary import LOWEST, exp_below
from student_ext.triton_kernels.problem import NO_CLASS, columns_from, integers

TOP, TIES, Z_SUM, SECOND, TOP_CLASS, MOMENT = map(constant, range(6))
LARGEST, DENSE_FIELDS = constant(6), constant(7)
PARTS_AT_ONCE = constant(16)


class Sums(NamedTuple):
    """The first sweep, over the columns that are not slots, with f = exp(z - top)."""

    top: Any  # max z
    ties: Any  # how many columns have z = top
    z_sum: Any  # for APL in the paper form
    second: Any  # for JNPL: the largest z below the top
    top_class: Any  # for JNPL: the lowest class with z = top
    moment: Any  # the sums of f^(j + 1) below the top. Beside a 1 they would lose their digits


class DenseSums(NamedTuple):
    """The second sweep. With c = w t, and g = c * (the base loss's slope):"""

    loss: Any  # sum of c (base + center_weight d); for "rank", the count
    weight: Any  # sum of c; for JNPL
    spread: Any  # sum of c * (the base loss's spread); for APL
    grad: Any  # sum of g, without the leading column
    grad_v: Any  # sum of g * own_slope, likewise; not for the softmax link
    lead_grad: Any  # g of the leading column
    largest: Any  # max of |g * own_slope| + center_weight |c|, to scale fp16 tiles


@device
def empty_sums(like, C: tl.constexpr):
    zero = tl.full(like.shape, 0, C.wide)
    lowest = tl.full(like.shape, LOWEST, C.wide)
    moment = ()
    for _ in tl.static_range(constant(C.moments)):
        moment += (zero,)
    none = tl.full(like.shape, NO_CLASS, tl.int32)
    return Sums(lowest, zero, zero, lowest, none, moment)


@device
def under(sums, top, C: tl.constexpr):
    """The same sums, seen from a `top` that is at least their own."""
    same = sums.top == top
    ratio = tl.exp(sums.top - top)
    ties = tl.where(same, sums.ties, 0.0)
    below = sums.ties - ties
    moment = ()
    factor = ratio
    for j in tl.static_range(constant(C.moments)):
        moment += ((sums.moment[j] + below) * factor,)
        factor *= ratio
    second, top_class = sums.second, sums.top_class
    if C.term == "jnpl":
        second = tl.where(same, second, sums.top)
        top_class = tl.where(same, top_class, NO_CLASS)
    return Sums(top, ties, sums.z_sum, second, top_class, moment)


@device
def add_strip(sums, z, top, columns, C: tl.constexpr):
    """Entry by entry, to sums that have a strip's shape. `z` is LOWEST outside the rest."""
    tie = (z == top).to(C.wide)
    below = z + tie * LOWEST
    terms = (exp_below(below, top, 1.0, C.half),)
    moment = (sums.moment[0] + terms[0],)
    for j in tl.static_range(1, constant(C.moments)):
        terms += (terms[j // 2] * terms[(j - 1) // 2],)
        moment += (sums.moment[j] + terms[j],)
    z_sum, second, top_class = sums.z_sum, sums.second, sums.top_class
    if C.term == "apl" and not C.bounded:
        z_sum += tl.where(z < LOWEST / 2, 0.0, z)
    if C.term == "jnpl":
        second = tl.maximum(second, tl.where(z == top, LOWEST, z))
        top_class = tl.minimum(top_class, tl.where(z == top, columns.label, NO_CLASS))
    return Sums(sums.top, sums.ties + tie, z_sum, second, top_class, moment)


@device
def join(sums, more, z_sum, C: tl.constexpr):
    """Adds `more` along its second axis. Both are seen from the same top."""
    moment = ()
    for j in tl.static_range(constant(C.moments)):
        moment += (sums.moment[j] + add_up(more.moment[j], 1),)
    second, top_class = sums.second, sums.top_class
    if C.term == "jnpl":
        second = tl.maximum(second, greatest(more.second, 1))
        top_class = tl.minimum(top_class, least(more.top_class, 1))
    ties = sums.ties + add_up(more.ties, 1)
    return Sums(sums.top, ties, z_sum, second, top_class, moment)


@device
def store_sums(start, sums, valid, batch, C: tl.constexpr):
    tl.store(start + TOP * batch, sums.top, valid)
    tl.store(start + TIES * batch, sums.ties, valid)
    tl.store(start + Z_SUM * batch, sums.z_sum, valid)
    if C.term == "jnpl":
        tl.store(start + SECOND * batch, sums.second, valid)
        tl.store(integers(start + TOP_CLASS * batch), sums.top_class, valid)
    for j in tl.static_range(constant(C.moments)):
        tl.store(start + (MOMENT + j) * batch, sums.moment[j], valid)


@device
def merged_sums(parts, count, fields, rows, batch, C: tl.constexpr):
    """The sums of `rows`, over `count` parts of `fields` vectors each, in a fixed order."""
    sums = empty_sums(rows, C)
    # Triton's compiler aborts on a loop that reduces a load into a sum with several later uses.
    z_sum = tl.full((rows.shape[0], PARTS_AT_ONCE), 0, C.wide)
    for first in span(0, count, PARTS_AT_ONCE):
        part = columns_from(first, PARTS_AT_ONCE)
        start = parts + part * fields * batch + rows[:, None]
        more = load_sums(start, (part < count) & (rows < batch)[:, None], batch, C)
        top = tl.maximum(sums.top, greatest(more.top, 1))
        z_sum += more.z_sum
        sums = join(under(sums, top, C), under(more, top[:, None], C), sums.z_sum, C)
    return Sums(sums[0], sums[1], add_up(z_sum, 1), sums[3], sums[4], sums[5])


@device
def load_sums(start, exists, batch, C: tl.constexpr):
    lowest = tl.full(start.shape, LOWEST, C.wide)
    second, top_class = lowest, tl.full(start.shape, NO_CLASS, tl.int32)
    if C.term == "jnpl":
        second = tl.load(start + SECOND * batch, exists, second)
        top_class = tl.load(integers(start + TOP_CLASS * batch), exists, top_class)
    moment = ()
    for j in tl.static_range(constant(C.moments)):
        moment += (tl.load(start + (MOMENT + j) * batch, exists, 0.0),)
    top = tl.load(start + TOP * batch, exists, lowest)
    ties = tl.load(start + TIES * batch, exists, 0.0)
    z_sum = tl.load(start + Z_SUM * batch, exists, 0.0)
    return Sums(top, ties, z_sum, second, top_class, moment)


@device
def merged_dense_sums(parts, count, rows, batch, C: tl.constexpr):
    zero = tl.full((rows.shape[0], PARTS_AT_ONCE), 0, C.wide)
    sums, largest = (zero, zero, zero, zero, zero, zero), zero
    if C.weighs:
        for first in span(0, count, PARTS_AT_ONCE):
            part = columns_from(first, PARTS_AT_ONCE)
            start = parts + part * DENSE_FIELDS * batch + rows[:, None]
            exists = (part < count) & (rows < batch)[:, None]
            added = ()
            for j in tl.static_range(LARGEST):
                added += (sums[j] + tl.load(start + j * batch, exists, 0.0),)
            sums = added
            largest = tl.maximum(largest, tl.load(start + LARGEST * batch, exists, 0.0))
    total = ()
    for j in tl.static_range(LARGEST):
        total += (add_up(sums[j], 1),)
    return DenseSums(
        total[0], total[1], total[2], total[3], total[4], total[5], greatest(largest, 1)
    )
