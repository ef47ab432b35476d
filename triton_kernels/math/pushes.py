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
from student_ext.triton_kernels.language import constant, device, rough_inverse, rough_log2
from student_ext.triton_kernels.math import strip as strips
from student_ext.triton_kernels.math.density import dof_slope
from student_ext.triton_kernels.math.elementary import LN2, LOWEST, at_least, log1p
from student_ext.triton_kernels.math.sums import Sums, empty_sums, store_sums

HEADROOM = constant(14)  # a product's fp16 operand is scaled so that its largest entry is near 2^14


class Curves(NamedTuple):
    """Some classes and their terms. The compiler drops the loads that go unused."""

    label: Any  # among all ranks' classes, in 32 bits
    rate: Any
    height: Any  # LOWEST past the last class
    decay: Any  # -1 - power
    inv_slope: Any
    peak_slope: Any
    excess: Any


class Gaps(NamedTuple):
    u: Any  # not for LEAN code
    y: Any
    log2_y: Any


@device
def read_curves(p, first, done, classes, offset, SIZE: tl.constexpr, AXIS: tl.constexpr):
    """SIZE classes from `first` + `done` on, along the given axis."""
    lane, padded = tl.arange(0, SIZE), at.round_up(classes, at.CLASS_BLOCK)
    terms = p.terms + (at.HEAD + first)
    return Curves(
        label=tl.expand_dims((first + offset).to(tl.int32) + done + lane, 1 - AXIS),
        rate=tl.expand_dims(tl.load(terms + at.RATE * padded + lane + done), 1 - AXIS),
        height=tl.expand_dims(tl.load(terms + at.HEIGHT * padded + lane + done), 1 - AXIS),
        decay=tl.expand_dims(tl.load(terms + at.DECAY * padded + lane + done), 1 - AXIS),
        inv_slope=tl.expand_dims(tl.load(terms + at.INV_SLOPE * padded + lane + done), 1 - AXIS),
        peak_slope=tl.expand_dims(tl.load(terms + at.PEAK_SLOPE * padded + lane + done), 1 - AXIS),
        excess=tl.expand_dims(tl.load(terms + at.MEAN_EXCESS * padded + lane + done), 1 - AXIS),
    )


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
def dof_term(gaps, curves, C: tl.constexpr, LEAN: tl.constexpr):
    """y dz/dn over the order. A class's sum of G times this, times INV_SLOPE, is its n's share."""
    delta_per_dof = curves.rate * C.delta
    if LEAN:
        of_w = delta_per_dof + 0.5
        return gaps.y * ((curves.peak_slope + of_w) + gaps.log2_y * (-LN2 / 2)) - of_w
    else:
        w = gaps.u * rough_inverse(gaps.y)
        return gaps.y * dof_slope(curves.peak_slope, delta_per_dof, gaps.log2_y * LN2, w, True)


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


@device
def whole_units(matrix, first, SIZE: tl.constexpr, C: tl.constexpr):
    """SIZE unit rows from `first` on, padded with zeros to a power of two."""
    columns = tl.arange(0, C.padded)[None, :]
    entries = matrix + first * C.pitch + (tl.arange(0, SIZE)[:, None] * C.pitch + columns)
    if C.padded == C.pitch:
        return tl.load(entries)
    else:
        return tl.load(entries, columns < C.pitch, 0.0)
