"""Temperature scaling (Guo et al. 2017), and the calibration error that it is judged by."""

import math

import torch
from torch import Tensor

from student_ext import predict
from student_ext.checks import check_integer
from student_ext.options import Options

LOWEST, HIGHEST = 0.01, 100.0  # with no mistake in the data, the best temperature would be 0


def fit_temperature(
    features: Tensor, means: Tensor, dof: Tensor, labels: Tensor, options: Options
) -> float:
    """The T that minimises the cross-entropy of softmax(z / T), with no [N, K] tensor."""
    own = predict.label_logits(features, means, dof, labels, options.scale)
    # The loss is convex in 1 / T. Newton's method, held inside a bracket that it narrows.
    low, high, inverse = 1 / HIGHEST, 1 / LOWEST, 1.0
    for _ in range(50):
        slope, curvature = _derivatives(features, means, dof, own, inverse, options)
        if not math.isfinite(slope):
            raise ValueError("features or the head's parameters hold NaN or inf")
        low, high = (low, inverse) if slope > 0 else (inverse, high)
        step = inverse - slope / curvature if curvature > 0 else math.inf
        previous, inverse = inverse, step if low <= step <= high else math.sqrt(low * high)
        if abs(inverse - previous) < 1e-4 * previous:
            break
    return 1 / inverse


def _derivatives(
    features: Tensor, means: Tensor, dof: Tensor, own: Tensor, inverse: float, options: Options
) -> tuple[float, float]:
    """Sums over the rows of the mean and the variance of z - z_y under softmax(z / T)."""
    peak = torch.zeros_like(own)
    moments = own.new_zeros(3, own.shape[0])
    for _, tile in predict.logit_tiles(features, means, dof, options):
        tile -= own[:, None]
        previous, peak = peak, torch.maximum(peak, tile.amax(1))
        moments *= ((previous - peak) * inverse).exp()
        term = (tile - peak[:, None]).mul_(inverse).exp_()
        for moment in moments:
            moment += term.sum(1)
            term *= tile
    mean = moments[1] / moments[0]
    return mean.sum().item(), (moments[2] / moments[0] - mean.square()).sum().item()


def calibration_error(confidence: Tensor, correct: Tensor, bins: int = 15) -> float:
    """Expected calibration error, from each row's top probability and whether it was right."""
    check_integer("bins", bins, 1)
    if confidence.ndim != 1 or correct.shape != confidence.shape or not len(confidence):
        raise ValueError(
            "confidence and correct must both have shape [N] with N >= 1, "
            f"but have {tuple(confidence.shape)} and {tuple(correct.shape)}"
        )
    confidence = confidence.float()
    index = (confidence * bins).long().clamp(max=bins - 1)
    gaps = confidence.new_zeros(bins).index_add(0, index, confidence - correct.float())
    return gaps.abs().sum().item() / len(confidence)
