"""Which feature vectors are duplicates. Pictures and texts start from the same rule."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from student_ext.data import Split

from ..neighbours import NEIGHBOURS, Neighbours
from ..rows import Rows

_NEAR = 0.075  # of the usual squared distance to the last neighbour
_ROUNDING = 1e-8  # of a typical row's squared length


@dataclass(frozen=True, eq=False)
class Known:
    """Samples with what has been computed of them."""

    samples: Split
    rows: Rows
    thumbnails: np.ndarray | None = None


def reach(train: Known, neighbours: Neighbours) -> np.ndarray:
    """Return the squared distance within which each sample's neighbours are unusually close."""
    labels, distances = train.samples.labels, neighbours.distances
    least = np.full(len(labels), _ROUNDING * train.rows.width)
    middle, last = np.median(distances[:, [NEIGHBOURS // 2 - 1, -1]], axis=0)
    if not 0 < last < np.inf:
        return least
    # On a surface of few dimensions, samples come close by chance. Half the neighbours lie
    # within `middle`, so about 8 / 2^12 of a sample's lie within the second bound.
    share = min(_NEAR, (middle / last) ** 12)
    # A class whose samples all look alike is no group of copies.
    return np.maximum(least, share * np.minimum(last, _class_medians(distances[:, -1], labels)))


def _class_medians(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return, for each sample, the median of `values` over its class."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    ranked = values[np.lexsort((values, classes))]
    return ranked[np.cumsum(sizes) - (sizes + 1) // 2][classes]


@dataclass(frozen=True, eq=False)
class Vectors:
    """Compares the samples of `own` with those of `train`, which may be the same set."""

    own: Known
    train: Known
    neighbours: Neighbours  # of `own`, among `train`
    reach: np.ndarray  # for each neighbour

    def candidates(self) -> np.ndarray:
        """Return the pairs [P, 2] of positions in `own` and `train` that are worth comparing."""
        return self.neighbours.pairs(self.neighbours.distances <= self.reach)

    def counted(self, pairs: np.ndarray) -> Iterator[list[int]]:
        """Yield the pairs, and show the progress if comparing them is slow."""
        return (pair.tolist() for pair in pairs)

    def same(self, row: int, other: int) -> bool:
        """Say whether a pair is the same sample. Of a vector, the distance has seen all."""
        return True
