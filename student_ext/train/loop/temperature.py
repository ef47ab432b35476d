"""A temperature from labels that may be wrong."""

from __future__ import annotations

import math

import numpy as np

from student_ext.head.temperature import HIGHEST, LOWEST

from .verdicts import Verdicts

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


def right_share(verdicts: Verdicts, chance: float, errors: float) -> float:
    """An estimate of the share of labels that are right.

    On the clearest tenth of the samples the model is rarely wrong, so that share is its agreement
    with the labels there. Within `errors` standard errors of `chance`, the model is only guessing.
    """
    best = verdicts.best
    count = max(len(best) // 10, min(_FEWEST, -(-len(best) // 2)))
    clearest = np.argsort(best[:, 1] / best[:, 0], kind="stable")[:count]
    least = chance + errors * math.sqrt(chance * (1 - chance) / count)
    return max(float(verdicts.right[clearest].mean()), least)


def accuracy_through_noise(verdicts: Verdicts, classes: int) -> float:
    """The agreement with labels that may be wrong, over the share of those that are right."""
    chance = 1 / classes
    share = right_share(verdicts, chance, errors=5)
    return min(_BEST, chance + (1 - chance) * (verdicts.right.mean() - chance) / (share - chance))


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
