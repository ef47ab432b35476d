"""Temperature scaling (Guo et al. 2017)."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

LOWEST, HIGHEST = 0.01, 100.0  # with no mistake in the data, the best temperature would be 0


def fit_temperature(
    tiles: Callable[[], Iterable[tuple[int, Tensor]]],
    own: Tensor,
    gather: Callable[[Tensor], Tensor],
) -> float:
    """The T that minimises the cross-entropy of softmax(z / T), with no [N, K] tensor.

    `tiles` gives z as `logits.tiles` does, and `own` is z_y [N]. `gather` stacks a tensor
    from every rank that holds classes.
    """
    # The loss is convex in 1 / T. Newton's method, held inside a bracket that it narrows.
    low, high, inverse = 1 / HIGHEST, 1 / LOWEST, 1.0
    for _ in range(50):
        sums = gather(_moments(tiles(), own, inverse))  # [ranks, 4, N]
        peaks = sums[:, :1]
        total, first, second = (sums[:, 1:] * ((peaks - peaks.amax(0)) * inverse).exp()).sum(0)
        mean = first / total
        slope, curvature = mean.sum().item(), (second / total - mean.square()).sum().item()
        if not math.isfinite(slope):
            raise ValueError("features or the head's parameters hold NaN or inf")
        low, high = (low, inverse) if slope > 0 else (inverse, high)
        step = inverse - slope / curvature if curvature > 0 else math.inf
        previous, inverse = inverse, step if low <= step <= high else math.sqrt(low * high)
        if abs(inverse - previous) < 1e-4 * previous:
            break
    return 1 / inverse


def _moments(tiles: Iterable[tuple[int, Tensor]], own: Tensor, inverse: float) -> Tensor:
    """[4, N]: the peak of u = z - z_y, then sum_k u^m exp((u - peak) / T) for m = 0, 1, 2."""
    peak = torch.zeros_like(own)
    moments = own.new_zeros(3, own.shape[0])
    for _, tile in tiles:
        tile -= own[:, None]
        previous, peak = peak, torch.maximum(peak, tile.amax(1))
        moments *= ((previous - peak) * inverse).exp()
        term = (tile - peak[:, None]).mul_(inverse).exp_()
        for moment in moments:
            moment += term.sum(1)
            term *= tile
    return torch.cat([peak[None], moments])
