"""What a sweep over some of a row's columns leaves behind. Sums merge across tiles and ranks.

In memory they lie as [parts, fields, B].
"""

from typing import Any, NamedTuple

import triton.language as tl

from student_ext.triton_kernels.elementary import LOWEST, exp_below
from student_ext.triton_kernels.language import add_up, constant, device, greatest, least, span
from student_ext.triton_kernels.problem import NO_CLASS, columns_from

TOP, TIES, Z_SUM, SECOND, TOP_CLASS, POWER = map(constant, range(6))
DENSE_PEAK, DENSE_FIELDS = constant(6), constant(7)
PARTS_AT_ONCE = constant(16)


class Sums(NamedTuple):
    """The first sweep, over the columns that are not slots, with f = exp(z - top)."""

    top: Any  # max z
    ties: Any  # how many columns have z = top
    z_sum: Any  # for APL in the paper form
    second: Any  # for JNPL: the largest z below the top
    top_class: Any  # for JNPL: the lowest class with z = top
    power: Any  # the sums of f^(j + 1) below the top. Beside a 1 they would lose their digits


class DenseSums(NamedTuple):
    """The second sweep. With c = w t, and g = c * (the base loss's slope):"""

    loss: Any  # sum of c (base + center_weight d); for "rank", the count
    mass: Any  # sum of c; for JNPL
    spread: Any  # sum of c * (the base loss's spread); for APL
    grad: Any  # sum of g, without the leading column
    grad_v: Any  # sum of g v, likewise; bounded form only
    lead_grad: Any  # g of the leading column
    peak: Any  # max of |g v| (|g| in the paper form) + center_weight |c|, to scale fp16 tiles


@device
def empty_sums(rows, C: tl.constexpr):
    zero = tl.full(rows.shape, 0, C.wide)
    lowest = tl.full(rows.shape, LOWEST, C.wide)
    power = ()
    for _ in tl.static_range(constant(C.powers)):
        power += (zero,)
    return Sums(lowest, zero, zero, lowest, tl.full(rows.shape, NO_CLASS, tl.int32), power)


@device
def under(sums, top, C: tl.constexpr):
    """The same sums, seen from a `top` that is at least their own."""
    same = sums.top == top
    ratio = tl.exp(sums.top - top)
    ties = tl.where(same, sums.ties, 0.0)
    below = sums.ties - ties
    power = ()
    factor = ratio
    for j in tl.static_range(constant(C.powers)):
        power += ((sums.power[j] + below) * factor,)
        factor *= ratio
    second, top_class = sums.second, sums.top_class
    if C.term == "JNPL":
        second = tl.where(same, second, sums.top)
        top_class = tl.where(same, top_class, NO_CLASS)
    return Sums(top, ties, sums.z_sum, second, top_class, power)


@device
def add_tile(sums, z, column_class, C: tl.constexpr):
    """`z` is LOWEST outside the rest."""
    sums = under(sums, tl.maximum(sums.top, greatest(z, 1)), C)
    at_top = z == sums.top[:, None]
    terms = (tl.where(at_top, 0.0, exp_below(z, sums.top, C.half)),)
    power = (sums.power[0] + add_up(terms[0], 1),)
    for j in tl.static_range(1, constant(C.powers)):
        terms += (terms[j // 2] * terms[(j - 1) // 2],)
        power += (sums.power[j] + add_up(terms[j], 1),)
    z_sum, second, top_class = sums.z_sum, sums.second, sums.top_class
    if C.term == "APL" and not C.bounded:
        z_sum += add_up(tl.where(z < LOWEST / 2, 0.0, z), 1)
    if C.term == "JNPL":
        second = tl.maximum(second, greatest(tl.where(at_top, LOWEST, z), 1))
        top_class = tl.minimum(top_class, least(tl.where(at_top, column_class, NO_CLASS), 1))
    return Sums(sums.top, sums.ties + add_up(at_top.to(C.wide), 1), z_sum, second, top_class, power)


@device
def store_sums(start, sums, valid, batch, C: tl.constexpr):
    tl.store(start + TOP * batch, sums.top, valid)
    tl.store(start + TIES * batch, sums.ties, valid)
    tl.store(start + Z_SUM * batch, sums.z_sum, valid)
    if C.term == "JNPL":
        tl.store(start + SECOND * batch, sums.second, valid)
        tl.store((start + TOP_CLASS * batch).to(tl.pointer_type(tl.int32)), sums.top_class, valid)
    for j in tl.static_range(constant(C.powers)):
        tl.store(start + (POWER + j) * batch, sums.power[j], valid)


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
        sums = under(sums, top, C)
        more = under(more, top[:, None], C)
        power = ()
        for j in tl.static_range(constant(C.powers)):
            power += (sums.power[j] + add_up(more.power[j], 1),)
        second, top_class = sums.second, sums.top_class
        if C.term == "JNPL":
            second = tl.maximum(second, greatest(more.second, 1))
            top_class = tl.minimum(top_class, least(more.top_class, 1))
        z_sum += more.z_sum
        sums = Sums(top, sums.ties + add_up(more.ties, 1), sums.z_sum, second, top_class, power)
    return Sums(sums.top, sums.ties, add_up(z_sum, 1), sums.second, sums.top_class, sums.power)


@device
def load_sums(start, exists, batch, C: tl.constexpr):
    lowest = tl.full(start.shape, LOWEST, C.wide)
    second, top_class = lowest, tl.full(start.shape, NO_CLASS, tl.int32)
    if C.term == "JNPL":
        second = tl.load(start + SECOND * batch, exists, second)
        integers = (start + TOP_CLASS * batch).to(tl.pointer_type(tl.int32))
        top_class = tl.load(integers, exists, top_class)
    power = ()
    for j in tl.static_range(constant(C.powers)):
        power += (tl.load(start + (POWER + j) * batch, exists, 0.0),)
    top = tl.load(start + TOP * batch, exists, lowest)
    ties = tl.load(start + TIES * batch, exists, 0.0)
    return Sums(top, ties, tl.load(start + Z_SUM * batch, exists, 0.0), second, top_class, power)


@device
def merged_dense_sums(parts, count, rows, batch, C: tl.constexpr):
    zero = tl.full((rows.shape[0], PARTS_AT_ONCE), 0, C.wide)
    sums, peak = (zero, zero, zero, zero, zero, zero), zero
    if C.weighs:
        for first in span(0, count, PARTS_AT_ONCE):
            part = columns_from(first, PARTS_AT_ONCE)
            start = parts + part * DENSE_FIELDS * batch + rows[:, None]
            exists = (part < count) & (rows < batch)[:, None]
            added = ()
            for j in tl.static_range(DENSE_PEAK):
                added += (sums[j] + tl.load(start + j * batch, exists, 0.0),)
            sums = added
            peak = tl.maximum(peak, tl.load(start + DENSE_PEAK * batch, exists, 0.0))
    total = ()
    for j in tl.static_range(DENSE_PEAK):
        total += (add_up(sums[j], 1),)
    return DenseSums(total[0], total[1], total[2], total[3], total[4], total[5], greatest(peak, 1))
