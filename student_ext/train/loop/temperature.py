"""A temperature from labels that may be wrong."""

from __future__ import annotations

import math

import numpy as np
from scipy.optimize import minimize

from student_ext.head.temperature import HIGHEST, LOWEST

from .verdicts import Verdicts

_FEWEST = 200  # samples behind the share of right labels, if that is no more than half
_BEST = 0.99  # a sample of a few thousand cannot vouch for a higher accuracy


def confidence(best: np.ndarray, classes: int, temperature: float) -> np.ndarray:
    """Each sample's top probability, from its k best [N, k] at a temperature of 1."""
    return _probabilities(best, classes, temperature)[:, 0]


def _probabilities(best: np.ndarray, classes: int, temperature: float) -> np.ndarray:
    """Those of the k best classes, and then of all the others together: [N, k + 1]."""
    best = best.astype(float).clip(min=1e-38)
    shares = (best / best[:, :1]) ** (1 / temperature)
    # The other classes go on from the k-th as a geometric series that has their total mass.
    most = classes - best.shape[1]
    mass = ((1 - best.sum(1)) / best[:, -1]).clip(0, most)
    ratio = (mass / (mass + 1)) ** (1 / temperature)
    shares = np.c_[shares, (ratio / (1 - ratio)).clip(max=most) * shares[:, -1]]
    return shares / shares.sum(1, keepdims=True)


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
    """The accuracy, from labels that may be wrong. It is the higher of two estimates.

    The agreement with the labels, over the share of those that are right, holds for any noise. But
    that share rests on few samples, and under heavy noise is often several points off. A likelihood
    uses all samples, but takes a labeller's confusion of look-alikes for the model's.
    """
    chance = 1 / classes
    share = right_share(verdicts, chance, errors=5)
    by_share = chance + (1 - chance) * (verdicts.right.mean() - chance) / (share - chance)
    likeliest = _likeliest_temperature(verdicts, classes)
    return min(_BEST, max(by_share, confidence(verdicts.best, classes, likeliest).mean()))


def _likeliest_temperature(verdicts: Verdicts, classes: int) -> float:
    """That which best explains the labels, if some follow the model and the rest are random."""
    best, places = verdicts.best, verdicts.places
    count, k = best.shape
    at_random = np.where(places < k, 1, classes - k) / classes

    def surprise(guess: np.ndarray) -> float:
        log_temperature, follow = guess
        own = _probabilities(best, classes, math.exp(log_temperature))[np.arange(count), places]
        return -np.log(follow * own + (1 - follow) * at_random).mean()

    # If no label had to follow the model, any temperature would suit one that only guesses.
    fewest = min(_BEST, 5 / math.sqrt(count))
    bounds = (math.log(LOWEST), math.log(HIGHEST)), (fewest, 1 - 1e-6)
    return math.exp(minimize(surprise, (0, _BEST), bounds=bounds).x[0])


def temperature_for(accuracy: float, verdicts: Verdicts, classes: int) -> float:
    """That at which the mean confidence is the accuracy."""
    low, high = LOWEST, HIGHEST
    for _ in range(12):  # confidence falls as the temperature rises
        middle = math.sqrt(low * high)
        too_sure = confidence(verdicts.best, classes, middle).mean() > accuracy
        low, high = (middle, high) if too_sure else (low, middle)
    return middle


def fit_through_noise(verdicts: Verdicts, classes: int) -> float:
    return temperature_for(accuracy_through_noise(verdicts, classes), verdicts, classes)
