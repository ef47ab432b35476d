"""A temperature from labels that may be wrong."""

from __future__ import annotations

import math

import numpy as np

from student_ext.calibration import HIGHEST, LOWEST

from .review import Verdicts

_BEST = 0.99  # a sample of a few thousand cannot vouch for a higher accuracy


def confidence(best: np.ndarray, classes: int, temperature: float) -> np.ndarray:
    """Each sample's top probability, from its k best [N, k] at a temperature of 1."""
    best = best.astype(float).clip(min=1e-38)
    shares = (best / best[:, :1]) ** (1 / temperature)
    # The other classes go on from the k-th as a geometric series that has their total mass.
    most = classes - best.shape[1]
    mass = ((1 - best.sum(1)) / best[:, -1]).clip(0, most)
    ratio = (mass / (mass + 1)) ** (1 / temperature)
    return 1 / (shares.sum(1) + (ratio / (1 - ratio)).clip(max=most) * shares[:, -1])


def fit_through_noise(verdicts: Verdicts, classes: int) -> float:
    """The temperature at which the mean confidence is the estimated accuracy.

    A likelihood would learn the noise: at 60% no probability would pass 0.4, and no threshold
    would fire. On the clearer half of the samples the model is rarely wrong, so its agreement with
    the labels there is the share of right labels. Agreement on all, over that share, is accuracy.
    """
    best, agrees, chance = verdicts.best, verdicts.right, 1 / classes
    clearer = np.argsort(best[:, 1] / best[:, 0], kind="stable")[: -(-len(best) // 2)]
    # Within a few standard errors of chance, the model is guessing and the share is unknown.
    share = max(agrees[clearer].mean() - chance, 5 * math.sqrt(chance / len(clearer)))
    accuracy = min(_BEST, chance + (1 - chance) * (agrees.mean() - chance) / share)

    low, high = LOWEST, HIGHEST
    for _ in range(12):  # confidence falls as the temperature rises
        middle = math.sqrt(low * high)
        too_sure = confidence(best, classes, middle).mean() > accuracy
        low, high = (middle, high) if too_sure else (low, middle)
    return middle
