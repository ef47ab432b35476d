"""Elementary functions that keep their digits near zero. NaN always comes through."""

import triton.language as tl

from student_ext.triton_kernels.language import constant, device, rough_inverse, rough_log2

LOWEST = constant(-1e30)  # finite, so that the difference of two is not NaN
LN2 = constant(0.6931471805599453)

# Q, a Chebyshev fit of exp on [0, 1], as in csrc/math/elementary.h: for fp32 and for fp64.
Q32 = (0.99999895, 1.00007546, 0.49912814, 0.170312055, 0.0349035112, 0.0138624969)
Q64 = (
    *(0.9999999999999996, 1.0000000000001142, 0.49999999999456231, 0.16666666676792416),
    *(0.04166666569389001, 0.0083333388378017719, 0.0013888691882462873, 0.00019845896543707803),
    *(2.4729456983641516e-5, 2.8293858865087708e-6, 2.2866523471979049e-7, 4.1502964492357192e-8),
)
# Beside fp16 operands a cubic will do: its relative error, 4e-4, is that of their rounding.
Q16 = (1.0, 1.0089197, 0.4415772, 0.2667913)


@device
def at_least(x, low):
    return tl.maximum(x, low, propagate_nan=tl.PropagateNan.ALL)


@device
def at_most(x, high):
    return tl.minimum(x, high, propagate_nan=tl.PropagateNan.ALL)


# ROUGH is for the B x K work beside fp16 operands: an error of 1e-4, for a third of the cost.


@device
def exp(x, ROUGH: tl.constexpr):
    return tl.exp2(x * (1 / LN2)) if ROUGH else tl.exp(x)


@device
def log(x, ROUGH: tl.constexpr):
    return rough_log2(x) * LN2 if ROUGH else tl.log(x)


@device
def inverse_of(x, ROUGH: tl.constexpr):
    return rough_inverse(x) if ROUGH else 1 / x


@device
def log1p(x, ROUGH: tl.constexpr):
    y = 1 + x
    if ROUGH:
        return tl.where(x < 1 / 128, x * (1 - x * 0.5), log(y, True))  # for x >= 0
    else:
        return tl.log(y) + (x - (y - 1)) / y  # the second term is what rounding y lost


@device
def expm1(x, ROUGH: tl.constexpr):
    if ROUGH:
        series = x * (1 + x * 0.5)
    else:
        series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    small = tl.abs(x) < (1 / 64 if ROUGH or x.dtype == tl.float64 else 1 / 4)
    return tl.where(small, series, exp(x, ROUGH) - 1)


@device
def exp_below(z, top, exponent, ROUGH: tl.constexpr):
    """f^exponent for f = exp(z - top), with one `top` for each row."""
    if ROUGH:
        return tl.exp2(z * (exponent * (1 / LN2)) - top * (exponent * (1 / LN2)))
    else:
        return tl.exp((z - top) * exponent)
