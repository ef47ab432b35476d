"""From pairs of samples to groups of duplicates, and to the test set's copies."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ..neighbours import Neighbours, nearest
from .vectors import Known, Vectors, reach

_MOST_MISSES = 2  # after so many comparisons that fail, a sample's further candidates are skipped


class Duplicates:
    """Finds the copies of the samples in `train`, whose `neighbours` are among themselves."""

    def __init__(self, train: Known, neighbours: Neighbours) -> None:
        self._train, self._neighbours = train, neighbours
        self._reach = reach(train, neighbours)

    def groups(self) -> np.ndarray:
        """Return each sample's group, or -1. The groups with conflicting labels come first."""
        from scipy.cluster.hierarchy import DisjointSet

        both = np.minimum(self._reach[:, None], self._reach[self._neighbours.others])
        judge = self._judge(self._train, self._neighbours, both)
        pairs = judge.candidates()
        pairs = pairs[pairs[:, 0] != pairs[:, 1]]
        sets, misses = DisjointSet(np.unique(pairs).tolist()), Counter[int]()
        for row, other in judge.counted(pairs):
            # Groups are compared by one member each, so that a slow drift forms no chain.
            a, b = sets[row], sets[other]
            if a == b or misses[row] >= _MOST_MISSES:
                continue
            if judge.same(a, b):
                sets.merge(a, b)
            else:
                misses[row] += 1
        labels = self._train.samples.labels
        found = [sorted(members) for members in sets.subsets() if len(members) > 1]
        found.sort(key=lambda members: (len(set(labels[members]) - {-1}) < 2, members[0]))
        groups = np.full(len(labels), -1)
        for number, members in enumerate(found):
            groups[members] = number
        return groups

    def copies_in(self, tests: dict[str, Known]) -> np.ndarray:
        """Return for each training sample a list such as ["test:17"] of its copies, or None."""
        copies = np.full(len(self._train.samples), None)
        for name, test in tests.items():
            for row, original in sorted(self._originals(test).items()):
                copies[original] = copies[original] or []
                copies[original].append(f"{name}:{test.samples.ids[row]}")
        return copies

    def _originals(self, test: Known) -> dict[int, int]:
        neighbours = nearest(self._train.rows, test.rows)
        judge = self._judge(test, neighbours, self._reach[neighbours.others])
        found, misses = dict[int, int](), Counter[int]()
        for row, other in judge.counted(judge.candidates()):
            if row in found or misses[row] >= _MOST_MISSES:
                continue
            if judge.same(row, other):
                found[row] = other
            else:
                misses[row] += 1
        return found

    def _judge(self, own: Known, neighbours: Neighbours, reach: np.ndarray) -> Vectors:
        # Pictures and texts need the libraries of their extras.
        kind: type[Vectors] = Vectors
        if own.samples.texts is not None:
            from .texts import Texts

            kind = Texts
        elif own.samples.has_images:
            from .pictures import Pictures

            kind = Pictures
        return kind(own, self._train, neighbours, reach)
