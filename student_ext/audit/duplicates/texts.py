"""Which texts are duplicates, judged on all of their characters."""

from __future__ import annotations

import unicodedata

import numpy as np
from rapidfuzz.distance.Levenshtein import distance

from .vectors import Known, Vectors

_MOST_EDITS = 20  # characters
_CONTRAST = 10  # any third text must be this many times as many edits away


class Texts(Vectors):
    def candidates(self) -> np.ndarray:
        """Put first the texts that are equal in their plain form, whatever their embeddings."""
        hashes = _hashes(self.train)
        own = hashes if self.own is self.train else _hashes(self.own)
        hashes, first = np.unique(hashes, return_index=True)
        place = hashes.searchsorted(own).clip(max=len(hashes) - 1)
        equal = np.stack([np.arange(len(own)), first[place]], 1)[hashes[place] == own]
        return np.concatenate([equal, super().candidates()])

    def same(self, row: int, other: int) -> bool:
        """Say whether two texts are equal in their plain form, or differ by a slip."""
        a, b = _plain(self.own, row), _plain(self.train, other)
        if a == b:
            return True
        labels = self.own.samples.labels[row], self.train.samples.labels[other]
        if min(labels) >= 0 and labels[0] != labels[1]:
            return False  # the few letters that differ may be the reason, as with "not"
        if (edits := distance(a, b, score_cutoff=_MOST_EDITS)) > _MOST_EDITS:
            return False
        # Where many texts follow one template, a few letters are all that each has to say.
        thirds = {_plain(self.train, n) for n in self.neighbours.others[row] if n >= 0} - {a, b}
        least = _CONTRAST * edits
        return min((distance(a, c, score_cutoff=least) for c in thirds), default=0) >= least


def _plain(known: Known, row: int) -> str:
    """Return a text without its case, its spacing and its final stop."""
    assert known.samples.texts is not None
    text = unicodedata.normalize("NFKC", known.samples.texts[row]).casefold()
    return " ".join(text.split()).rstrip(" .!。")


def _hashes(known: Known) -> np.ndarray:
    return np.array([hash(_plain(known, row)) for row in range(len(known.samples))])
