"""Distances on the unit sphere and the Student log-density, accurate in float32 for any n."""

import math

import torch
from torch import Tensor

from student_ext.loss import precision
from student_ext.loss.options import Constants

# Stirling's series: lgamma(x) = (x - 1/2) ln x - x + ln(2 pi) / 2 + sum_j c_j / x^(2j + 1).
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_SHIFT = 8  # from here up, the series is good to 1e-14


def unit_features(features: Tensor, constants: Constants) -> Tensor:
    """Rows of length 1, centred first if the form says so. A zero row gets no gradient."""
    if constants.centred:
        features = features - features[..., :1].detach()  # so that equal entries give exact zeros
        features = features - features.mean(-1, keepdim=True)
    return unit(features)


def unit_means(means: Tensor, constants: Constants) -> Tensor:
    """Each mean over its length, or over `constants.shortest` if that is more."""
    if not constants.shortest:
        return unit(means)
    return torch.where(_is_short(means, constants), means / constants.shortest, unit(means))


def unit(rows: Tensor) -> Tensor:
    """Rows scaled to length 1. A zero row stays zero and gets no gradient."""
    largest = rows.detach().abs().amax(-1, keepdim=True)
    zero = largest == 0
    rows = rows / largest.masked_fill(zero, 1)  # so that no square overflows or vanishes
    return rows * rows.square().sum(-1, keepdim=True).masked_fill(zero, 1).rsqrt() * ~zero


def cosines(features: Tensor, means: Tensor, constants: Constants) -> Tensor:
    return unit_features(features, constants) @ unit_means(means, constants).T


def paired(features: Tensor, means: Tensor, constants: Constants) -> Tensor:
    """1 - cos of each row with its own mean, from the difference: exact near cos = 1."""
    dtype = precision.accumulator(features, means)
    x, mu = unit_features(features.to(dtype), constants), unit_means(means.to(dtype), constants)
    off_sphere = (
        (x == 0).all(-1) | (mu == 0).all(-1) | _is_short(means.to(dtype), constants)[..., 0]
    )
    return torch.where(off_sphere, 1 - (x * mu).sum(-1), (x - mu).square().sum(-1) / 2)


def distances(features: Tensor, means: Tensor, constants: Constants) -> Tensor:
    """d = s (1 - cos) from every row to every mean, [B, K], exact for the nearest mean."""
    cos = cosines(features, means, constants)
    nearest = cos.argmax(1)
    exact = paired(features, means.index_select(0, nearest), constants)
    return constants.scale * (1 - cos).scatter(1, nearest[:, None], exact[:, None])


def _is_short(means: Tensor, constants: Constants) -> Tensor:
    return means.detach().square().sum(-1, keepdim=True) < constants.shortest**2


def log_density(d: Tensor, dof: Tensor, dim: int) -> Tensor:
    """z = log_peak(n) - ((n + L) / 2) log1p(d / n), with L = ln D."""
    # n enters only through 1 / n, so autograd never subtracts two nearly equal terms.
    return log_peak(dof, dim) - d * (0.5 + math.log(dim) / 2 / dof) * _log1p_ratio(d / dof)


def log_peak(dof: Tensor, dim: int) -> Tensor:
    """lgamma((n + L) / 2) - lgamma(n / 2) - (L / 2) ln n, by a series: the lgammas cancel."""
    x, delta = dof / 2, math.log(dim) / 2
    shifted = x + _SHIFT
    step = delta / shifted
    stirling = delta * (_log1p_ratio(step) - 1) + (delta - 0.5) * step.log1p()
    stirling = stirling + (_stirling_tail(shifted + delta) - _stirling_tail(shifted))
    steps = x[..., None] + torch.arange(_SHIFT, dtype=x.dtype, device=x.device)
    unshift = delta * (_SHIFT / x).log1p() - (delta / steps).log1p().sum(-1)
    return stirling + unshift - delta * math.log(2) + 0 * x  # an infinite n shows, as NaN


def _stirling_tail(x: Tensor) -> Tensor:
    inverse_square = x.square().reciprocal()
    total = torch.zeros_like(x)
    for coefficient in reversed(_STIRLING):
        total = total * inverse_square + coefficient
    return total / x


def _log1p_ratio(u: Tensor) -> Tensor:
    """log1p(u) / u. Near 0 a Pade approximant takes over, whose derivative does not cancel."""
    small = u < 2 * torch.finfo(u.dtype).eps ** (1 / 3)
    safe = u.masked_fill(small, 1)
    return torch.where(small, 0.25 + 1.125 / (1.5 + u), safe.log1p() / safe)
