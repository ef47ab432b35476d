"""The base losses as functions of ln p_k. student_ext/bases.py defines them.

Each returns its value and its slope in ln p_k. `a` and `b` are Base.weights().
"""

import triton.language as tl

from student_ext.triton_kernels.elementary import at_least, expm1, log1p
from student_ext.triton_kernels.language import device


@device
def complement(log_p):
    return at_least(-expm1(log_p), 0.0)  # 1 - p


@device
def ce(log_p):
    return -log_p, tl.full(log_p.shape, -1, log_p.dtype)


@device
def gce(log_p, a):
    return expm1(a * log_p) * (-1 / a), -tl.exp(a * log_p)


@device
def sce(log_p, a, b):
    return b * complement(log_p) - a * log_p, -a - b * tl.exp(log_p)


@device
def mae(log_p, a):
    return a * complement(log_p), -a * tl.exp(log_p)


@device
def focal(log_p, a):
    rest = at_least(complement(log_p), 1e-30)
    surprise = at_least(-log_p, 0.0)
    focus = tl.exp(a * tl.log(rest))
    return focus * surprise, -focus * (1 + a * tl.exp(log_p) * surprise / rest)


@device
def apl(log_p, sum_log_p, a, b):
    active = a / sum_log_p
    return active * log_p + b * complement(log_p), active - b * tl.exp(log_p)


@device
def js(log_p, a, b):
    log_p = at_least(log_p, -40.0)
    p = tl.exp(log_p)
    rest = complement(log_p)
    gap = log1p(a * rest / p)  # ln m_y - ln p_y
    value = rest - (a * log_p + (p + a * rest) * gap) * (1 / ((1 - a) * b))
    return value, -p * (1 + gap * (1 / b))


@device
def base_loss(log_p, sum_log_p, spec, C: tl.constexpr):
    if C.term == "CE" or C.term == "confidence":
        return ce(log_p)
    elif C.term == "GCE":
        return gce(log_p, spec.a)
    elif C.term == "SCE":
        return sce(log_p, spec.a, spec.b)
    elif C.term == "MAE":
        return mae(log_p, spec.a)
    elif C.term == "Focal":
        return focal(log_p, spec.a)
    elif C.term == "APL":
        return apl(log_p, sum_log_p, spec.a, spec.b)
    elif C.term == "JS":
        return js(log_p, spec.a, spec.b)
    else:
        tl.static_assert(C.term == "JNPL")  # it belongs to the row: see add_jnpl in rows.py
        zero = tl.full(log_p.shape, 0, log_p.dtype)
        return zero, zero


@device
def apl_spread(log_p, sum_log_p, spec):
    """The slope in sum_j ln p_j, which only APL has."""
    return log_p * (-spec.a / (sum_log_p * sum_log_p))
