"""The Student log-density z = peak - power * log1p(u), u = d (1 + margin t) / n, and its slopes."""

import triton.language as tl

from student_ext.backends import interface
from student_ext.loss import tempered
from student_ext.triton_kernels.language import add_up, constant, device
from student_ext.triton_kernels.math.elementary import log1p

STIRLING = constant((1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360))
SHIFT = constant(8)
EVEN = constant(tempered.EVEN)
SQUARE, ABS = constant(interface.DOF_SQUARE), constant(interface.DOF_ABS)


@device
def prior_from_tally(tally, k, wanted, classes, wide: tl.constexpr):
    """As `prior` in loss/tempered.py."""
    count, even = tl.load(tally + k, wanted, 0.0).to(wide), tl.full((), EVEN, wide)
    counted = tl.load(tally + classes).to(wide)
    return (1 - even) * (count + 1) / (counted + classes.to(wide)) + even / classes.to(wide)


@device
def dof_from_raw(r, spec, C: tl.constexpr):
    """n and dn/dr."""
    if C.dof_rule == SQUARE:
        return r * r + spec.least_dof, 2 * r
    elif C.dof_rule == ABS:
        return tl.abs(r) + spec.least_dof, (r > 0).to(r.dtype) - (r < 0).to(r.dtype)
    else:
        # A GPU cannot raise, so n <= 0 must reach the loss.
        return tl.where(r > 0, r, float("nan")), tl.full(r.shape, 1, r.dtype)


@device
def log1p_excess(log1p_u, w, ROUGH: tl.constexpr):
    """log1p(u) - w for w = u / (1 + u). It is about u^2 / 2, so a small w takes the series."""
    if ROUGH:
        series = w * w * (1 / 2 + w * (1 / 3))
    else:
        series = w * w * (1 / 2 + w * (1 / 3 + w * (1 / 4 + w * (1 / 5))))
    return tl.where(w < (1 / 4096 if w.dtype == tl.float64 else 1 / 32), series, log1p_u - w)


@device
def stirling_tail(x):
    """The terms of Stirling's series for lgamma that fall with x, and their slope; x >= 8."""
    inverse = 1 / x
    square = inverse * inverse
    value = tl.full(x.shape, 0, x.dtype)
    slope = value
    for j in tl.static_range(5 if x.dtype == tl.float64 else 2, -1, -1):
        value = value * square + STIRLING[j]
        slope = slope * square - STIRLING[j] * (2 * j + 1)
    return value * inverse, slope * square


@device
def log_peak(n, C: tl.constexpr):
    """lgamma(x + delta) - lgamma(x) - delta ln x at x = n / 2, and its slope in n.

    That is z at d = 0, less a constant that no loss sees. The lgammas themselves would cancel.
    """
    x = n * 0.5
    shifted = x + SHIFT
    step = C.delta / shifted
    w = C.delta / (shifted + C.delta)
    log_step = log1p(step, False)
    high, high_slope = stirling_tail(shifted + C.delta)
    low, low_slope = stirling_tail(shifted)
    value = (shifted + (C.delta - 0.5)) * log_step - C.delta + (high - low)
    slope = log1p_excess(log_step, w, False) - step * w + w / (2 * shifted)
    slope += high_slope - low_slope

    steps = x[:, None] + tl.arange(0, SHIFT).to(x.dtype)[None, :]
    ratio = C.delta / steps
    value += C.delta * log1p(SHIFT / x, False) - add_up(log1p(ratio, False), 1)
    slope += add_up(ratio / (steps + C.delta), 1) - C.delta * SHIFT / (x * shifted)
    return value, slope * 0.5


@device
def dof_slope(peak_slope, delta_per_dof, log1p_u, w, ROUGH: tl.constexpr):
    """dz/dn over the order."""
    return peak_slope - 0.5 * log1p_excess(log1p_u, w, ROUGH) + delta_per_dof * w
