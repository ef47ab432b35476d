"""Disputes may show a fault of the model, and then they say nothing about the labels."""

import numpy as np

CHANCE = 3  # standard deviations that a count may stray by chance
_LEAST_KAPPA = 0.05
_MOST_CROWDING = 0.1  # of the samples, for each scored epoch


def has_learnt(given: np.ndarray, predicted: np.ndarray, epochs: float) -> bool:
    """Say whether a model beats chance, and does not crowd the samples into a few classes.

    A model that has only begun to learn predicts some classes far too often, and its disputes
    gather there. Crowding that lasts for many `epochs` comes from the labels instead.
    """
    if (agrees := given == predicted).all():
        return True
    classes = 1 + max(given.max(), predicted.max())
    labels, sizes = (np.bincount(side, minlength=classes) for side in (given, predicted))
    chance = labels @ sizes / len(given) ** 2
    kappa = (agrees.mean() - chance) / (1 - chance)
    disputed = np.bincount(predicted[~agrees], minlength=classes) / sizes.clip(1)
    crowding = (sizes - labels) @ disputed / len(given)
    return bool(kappa > _LEAST_KAPPA and crowding < _MOST_CROWDING * epochs)


def overreach(lead: np.ndarray, given: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the disputes that come from misplaced boundaries, if most of them do.

    A model that takes all classes for equally common gives a rare class too much room. At the
    fringe of that class, one other label then outnumbers its own.
    """
    agrees = given == predicted
    own = places(predicted, lead, agrees)[~agrees]
    pair = np.unique(np.c_[predicted, given][~agrees], axis=0, return_inverse=True)[1].ravel()
    other = places(pair, lead[~agrees])
    surplus = np.where(other - own > CHANCE * np.sqrt(other + own), other - own, -1)
    # The right boundary lies where the other label is furthest ahead.
    best, boundary = np.zeros((2, len(pair)), int)
    np.maximum.at(best, pair, surplus)
    np.maximum.at(boundary, pair, other * (surplus == best[pair]))
    found = np.zeros(len(given), bool)
    found[~agrees] = other <= boundary[pair]
    return found & (2 * found.sum() > len(pair))


def places(groups: np.ndarray, key: np.ndarray, counted: np.ndarray | None = None) -> np.ndarray:
    """Return each item's place by rising `key` in its group, from 1, among the `counted` items."""
    counted = np.ones(len(groups), bool) if counted is None else counted
    order, sizes = np.lexsort((key, groups)), np.bincount(groups, counted).astype(int)
    found = np.empty(len(groups), int)
    found[order] = np.cumsum(counted[order])
    return found - (np.cumsum(sizes) - sizes)[groups]
