"""A temperature from noisy labels, for when no clean ones can be held out."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from student_ext.calibration import HIGHEST, LOWEST

_BEST = 0.99  # a sample of a few thousand cannot vouch for a higher accuracy


@torch.no_grad()
def fit_through_noise(head: Any, features: Tensor, labels: Tensor) -> float:
    """Store the temperature at which the mean confidence is the estimated accuracy.

    A likelihood would learn the noise: at 60% no probability would pass 0.4, and no threshold
    would fire. On the clearer half of the samples the model is rarely wrong, so its agreement with
    the labels there is the share of right labels. Agreement on all, over that share, is accuracy.
    """
    head.temperature.fill_(1)
    best, classes = head.topk(features, 2)
    agrees = (classes[:, 0] == labels).float()
    clearer = (best[:, 1] / best[:, 0]).argsort(stable=True)[: -(-len(labels) // 2)]
    chance = 1 / head.num_classes
    # Within a few standard errors of chance, the model is guessing and the share is unknown.
    share = (agrees[clearer].mean() - chance).clamp_min(5 * math.sqrt(chance / len(clearer)))
    accuracy = (chance + (1 - chance) * (agrees.mean() - chance) / share).clamp(max=_BEST)

    low, high = LOWEST, HIGHEST
    for _ in range(10):  # confidence falls as the temperature rises
        middle = math.sqrt(low * high)
        head.temperature.fill_(middle)
        low, high = (middle, high) if head.topk(features, 1)[0].mean() > accuracy else (low, middle)
    return middle
