"""Samples kept from training, to test on where there is no test set."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

_ENOUGH = 2000  # samples tested: each further fold is another run


def folds(labels: np.ndarray, share: float, seed: int) -> Iterator[np.ndarray]:
    """Masks of rows that do not overlap, each with that share of every class. None empties a class.

    They end once all rows, or enough, have had their turn.
    """
    rng, sizes = np.random.default_rng([seed, 0, 0, 1]), np.bincount(labels)
    order = np.lexsort((rng.random(len(labels)), labels))
    place = np.empty(len(labels))
    place[order] = np.arange(len(labels)) - np.repeat(sizes.cumsum() - sizes, sizes)
    # A class's rows lie evenly around a circle, and each fold takes the next arc.
    turn = (place + rng.random(len(sizes))[labels]) / sizes[labels] // share
    turn[sizes[labels] == 1] = -1
    for number in np.unique(turn[turn >= 0]):
        if number * share * len(labels) < _ENOUGH:
            yield turn == number
