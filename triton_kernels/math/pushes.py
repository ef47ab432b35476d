"""The tempered form with one sum a row, for the routes "flash" and "stored".

With y = 1 + u, a class of the rest adds f = exp(peak) y^-power to the row's sum. Its *push* is

    E = df/d(cos) = f slope / y,  with slope = power * rate,  so  log2 E = HEIGHT + DECAY log2 y

which takes one logarithm and one exponential, and depends on no sum. The slots' pushes are 0.
If the rest carries no weight, G = d(loss)/d(cos) is E times one number for each row.

LEAN is for blocks of classes whose n is neither tiny nor large; see forward/prepare.py.
"""

from typing import Any, NamedTuple

import triton.language as tl

from student_ext.triton_kernels import problem as at
from student_ext.triton_kernels.language import device, prefetch, rough_inverse, rough_log2
from student_ext.triton_kernels.math import strip as strips
from student_ext.triton_kernels.math.density import dof_slope
from student_ext.triton_kernels.math.elementary import LN2, LOWEST, at_least, log1p
from student_ext.triton_kernels.math.sums import Sums, empty_sums, store_sums


class Curves(NamedTuple):
    """Some classes and their terms. The compiler drops the loads that go unused."""

    label: Any  # among all ranks' classes, in 32 bits
    rate: Any
    height: Any  # at most LOWEST past the last class
    decay: Any  # -1 - power
    inv_slope: Any
    peak_slope: Any
    excess: Any


class Line(NamedTuple):
    """s y = origin - tilt cos, and log2 E = height + DECAY log2(s y), for some s of each class.

    Each flash kernel picks the s that saves its LEAN code an instruction for each row and class.
    """

    origin: Any
    tilt: Any
    height: Any


class Gaps(NamedTuple):
    u: Any  # not for LEAN code
    y: Any
    log2_y: Any


@device
def read_curves(p, first, done, classes, offset, SIZE: tl.constexpr, AXIS: tl.constexpr):
    """SIZE classes from `first` + `done` on, along the given axis."""
    lane = tl.arange(0, SIZE)
    place = (first, done, lane, classes)
    return Curves(
        label=tl.expand_dims((first + offset).to(tl.int32) + done + lane, 1 - AXIS),
        rate=strips.class_term(p, place, at.RATE, AXIS),
        height=strips.class_term(p, place, at.HEIGHT, AXIS),
        decay=strips.class_term(p, place, at.DECAY, AXIS),
        inv_slope=strips.class_term(p, place, at.INV_SLOPE, AXIS),
        peak_slope=strips.class_term(p, place, at.PEAK_SLOPE, AXIS),
        excess=strips.class_term(p, place, at.MEAN_EXCESS, AXIS),
    )


@device
def prefetch_curves(p, first, classes, SIZE: tl.constexpr):
    """Asks for what LEAN code reads of SIZE classes' Curves, so it arrives during the product."""
    k = first + tl.arange(0, SIZE)
    prefetch(at.class_field(p, k, at.HEIGHT, classes))
    prefetch(at.class_field(p, k, at.DECAY, classes))
    prefetch(at.class_field(p, k, at.INV_SLOPE, classes))
    prefetch(at.class_field(p, k, at.RATE, classes))


@device
def curve_of(peak, power, rate):
    """HEIGHT, DECAY and INV_SLOPE. Past the last class, the power is 0."""
    slope = tl.where(power == 0, 1.0, power * rate)
    return peak * (1 / LN2) + rough_log2(slope), -1 - power, rough_inverse(slope)


@device
def derive_curves(p, first, classes, offset, SIZE: tl.constexpr, AXIS: tl.constexpr):
    """`read_curves` for the route "flash", which does not store them."""
    found = strips.read_columns(p, first, 0, classes, offset, SIZE, AXIS)
    height, decay, inv_slope = curve_of(found.peak, found.power, found.rate)
    excess = strips.class_term(p, (first, 0, tl.arange(0, SIZE), classes), at.MEAN_EXCESS, AXIS)
    return Curves(found.label, found.rate, height, decay, inv_slope, found.peak_slope, excess)


@device
def line_of(height, decay, rate, s, log2_s):
    return Line(s + s * rate, s * rate, height - decay * log2_s)


@device
def dof_line(curves, C: tl.constexpr):
    """A Line, a lift and a unit, such that dof_term = (s y log2(s y) + lift) * unit in LEAN code.

    There log2 s is about -3 / n, and MOST_SLOPE keeps n large enough for the range of fp32.
    """
    of_w = curves.rate * C.delta + 0.5
    log2_s = (curves.peak_slope + of_w) * (-2 / LN2)
    s = tl.exp2(log2_s)
    line = line_of(curves.height, curves.decay, curves.rate, s, log2_s)
    return line, s * of_w * (2 / LN2), rough_inverse(s) * (-LN2 / 2)


@device
def gaps_of(cos, rows, curves, LEAN: tl.constexpr):
    if LEAN:
        y = (1 + curves.rate) - curves.rate * cos
        return Gaps(y, y, rough_log2(y))
    else:
        excess = strips.field(rows, at.EXCESS) + curves.excess
        u = at_least((1 - cos) + excess * cos, 0.0) * curves.rate
        return Gaps(u, 1 + u, log1p(u, True) * (1 / LN2))


@device
def log2_push(gaps, curves):
    return curves.height + curves.decay * gaps.log2_y


@device
def dof_term(gaps, curves, C: tl.constexpr):
    """y dz/dn over the order. A class's sum of G times this, times INV_SLOPE, is its n's share."""
    w = gaps.u * rough_inverse(gaps.y)
    return gaps.y * dof_slope(curves.peak_slope, curves.rate * C.delta, gaps.log2_y * LN2, w, True)


@device
def summed_dof_term(total, of_y, of_y_log2_y, curves, C: tl.constexpr):
    """The sum of G * dof_term for LEAN code, from the sums of G, G y and G y log2 y."""
    of_w = curves.rate * C.delta + 0.5
    return of_y * (curves.peak_slope + of_w) - of_y_log2_y * (LN2 / 2) - of_w * total


@device
def store_total(start, total, reference, valid, batch, C: tl.constexpr):
    """Leaves a part whose sum of f is total * 2^reference, and returns that sum's logarithm.

    To `close` the part is a single class with this logit, so it needs no code of its own.
    """
    empty = empty_sums(total, C)
    top = tl.where(total == 0, LOWEST, tl.log(total) + reference * LN2)
    ties = (total != 0).to(C.wide)
    sums = Sums(top, ties, empty.z_sum, empty.second, empty.top_class, empty.moment)
    store_sums(start, sums, valid, batch, C)
    return top


@device
def row_factors(g, record, rows, wanted, C: tl.constexpr):
    """G over exp(-TOP) E, for rows with these records. A shared upstream gradient is left out."""
    factor = tl.load(record + (at.ROW_FIELDS + at.SLOT_FIELDS * C.slots + 1))
    if C.reduction == "none":  # an ignored row's factor is 0, and its upstream may be NaN
        factor *= tl.load(g.upstream + rows, wanted & (tl.load(record + at.COUNTED) != 0), 0.0)
    return factor
