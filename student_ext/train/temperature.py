"""A temperature from labels that may be wrong."""

from __future__ import annotations

import math

import numpy as np

from student_ext.head.temperature import HIGHEST, LOWEST
from student_ext.loss.tempered import sharpness

from .review import Verdicts
from .settings import Settings

_FEWEST = 200  # samples behind the share of right labels, if that is no more than half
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


def plain_accuracy(verdicts: Verdicts) -> float:
    """Of labels that are right. By Laplace's rule, a few samples never make it certain."""
    return (int(verdicts.right.sum()) + 1) / (len(verdicts.right) + 2)


def accuracy_through_noise(verdicts: Verdicts, classes: int) -> float:
    """An estimate from labels that may be wrong.

    On the clearest quarter of the samples the model is rarely wrong, so its agreement with the
    labels there is the share of right labels. Agreement on all, over that share, is accuracy.
    """
    best, agrees, chance = verdicts.best, verdicts.right, 1 / classes
    count = max(len(best) // 4, min(_FEWEST, -(-len(best) // 2)))
    clearest = np.argsort(best[:, 1] / best[:, 0], kind="stable")[:count]
    # Within a few standard errors of chance, the model is guessing and the share is unknown.
    share = max(agrees[clearest].mean() - chance, 5 * math.sqrt(chance / count))
    return min(_BEST, chance + (1 - chance) * (agrees.mean() - chance) / share)


def temperature_for(accuracy: float, verdicts: Verdicts, classes: int) -> float:
    """That at which the mean confidence is the accuracy.

    A likelihood would learn any noise: at 60% no probability would pass 0.4.
    """
    low, high = LOWEST, HIGHEST
    for _ in range(12):  # confidence falls as the temperature rises
        middle = math.sqrt(low * high)
        too_sure = confidence(verdicts.best, classes, middle).mean() > accuracy
        low, high = (middle, high) if too_sure else (low, middle)
    return middle


def fit_through_noise(verdicts: Verdicts, classes: int) -> float:
    return temperature_for(accuracy_through_noise(verdicts, classes), verdicts, classes)


def natural_temperature(settings: Settings, classes: int) -> float | None:
    """That which needs no samples, where there is one. A fit on trained samples is biased.

    The tempered and bounded forms learn the same densities, which the first sharpens by a rule
    in K. Any other head learns a likelihood, and with it the noise.
    """
    if settings.head != "student":
        return None
    return {"tempered": 1.0, "bounded": 1 / sharpness(classes)}.get(settings.form)
