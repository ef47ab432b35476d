"""The base losses as functions of ln p_k. loss/bases.py defines them.

Each returns its value and its slope in ln p_k. `a` and `b` are Base.weights().
"""

import triton.language as tl

from student_ext.triton_kernels.language import device
from student_ext.triton_kernels.math.elementary import at_least, exp, expm1, inverse_of, log, log1p


@device
def miss_of(log_p, ROUGH: tl.constexpr):
    return at_least(-expm1(log_p, ROUGH), 0.0)  # 1 - p


@device
def ce(log_p):
    return -log_p, tl.full(log_p.shape, -1, log_p.dtype)


@device
def gce(log_p, a, ROUGH: tl.constexpr):
    return expm1(a * log_p, ROUGH) * (-1 / a), -exp(a * log_p, ROUGH)


@device
def sce(log_p, a, b, ROUGH: tl.constexpr):
    return b * miss_of(log_p, ROUGH) - a * log_p, -a - b * exp(log_p, ROUGH)


@device
def mae(log_p, a, ROUGH: tl.constexpr):
    return a * miss_of(log_p, ROUGH), -a * exp(log_p, ROUGH)


@device
def focal(log_p, a, ROUGH: tl.constexpr):
    miss = at_least(miss_of(log_p, ROUGH), 1e-30)
    surprise = at_least(-log_p, 0.0)
    focus = exp(a * log(miss, ROUGH), ROUGH)
    lean = a * exp(log_p, ROUGH) * surprise * inverse_of(miss, ROUGH)
    return focus * surprise, -focus * (1 + lean)


@device
def apl(log_p, sum_log_p, a, b, ROUGH: tl.constexpr):
    active = a / sum_log_p
    return active * log_p + b * miss_of(log_p, ROUGH), active - b * exp(log_p, ROUGH)


@device
def js(log_p, a, b, ROUGH: tl.constexpr):
    log_p = at_least(log_p, -40.0)
    p = exp(log_p, ROUGH)
    miss = miss_of(log_p, ROUGH)
    gap = log1p(a * miss * inverse_of(p, ROUGH), ROUGH)  # ln m_y - ln p_y
    value = miss - (a * log_p + (p + a * miss) * gap) * (1 / ((1 - a) * b))
    return value, -p * (1 + gap * (1 / b))


@device
def base_loss(log_p, sum_log_p, spec, C: tl.constexpr, ROUGH: tl.constexpr):
    """Under the tempered link `log_p` is ln P, and the base loss sees (P^q - 1) / q instead."""
    if C.tempered:
        exponent = spec.robustness * log_p
        seen = expm1(exponent, ROUGH) * (1 / spec.robustness)
        value, slope = chosen_base(seen, sum_log_p, spec, C, ROUGH)
        return value, slope * exp(exponent, ROUGH)
    else:
        return chosen_base(log_p, sum_log_p, spec, C, ROUGH)


@device
def chosen_base(log_p, sum_log_p, spec, C: tl.constexpr, ROUGH: tl.constexpr):
    if C.term == "ce" or C.term == "confidence":
        return ce(log_p)
    elif C.term == "gce":
        return gce(log_p, spec.a, ROUGH)
    elif C.term == "sce":
        return sce(log_p, spec.a, spec.b, ROUGH)
    elif C.term == "mae":
        return mae(log_p, spec.a, ROUGH)
    elif C.term == "focal":
        return focal(log_p, spec.a, ROUGH)
    elif C.term == "apl":
        return apl(log_p, sum_log_p, spec.a, spec.b, ROUGH)
    elif C.term == "js":
        return js(log_p, spec.a, spec.b, ROUGH)
    else:
        tl.static_assert(C.term == "jnpl")
        return mae(log_p, spec.b, ROUGH)  # its other terms belong to the row: see rows.py


@device
def apl_spread(log_p, sum_log_p, spec):
    """The slope in sum_j ln p_j, which only APL has."""
    return log_p * (-spec.a / (sum_log_p * sum_log_p))
