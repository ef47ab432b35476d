"""Millions of strings in two arrays."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice

import numpy as np


class Strings:
    """A sequence of strings, packed into one buffer.

    A list of str costs about 60 bytes an item on top of the text, and a forked DataLoader worker
    copies every page whose reference counts it touches. Two flat buffers stay shared.
    """

    def __init__(self, items: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._ends = array("q", [0])
        items = iter(items)
        # File names need not be valid UTF-8.
        while chunk := [item.encode("utf-8", "surrogateescape") for item in islice(items, 4096)]:
            self._ends.extend(accumulate(map(len, chunk), initial=self._ends.pop()))
            self._text += b"".join(chunk)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int | np.integer) -> str:
        row = range(len(self))[index]
        return self._text[self._ends[row] : self._ends[row + 1]].decode("utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return (self[row] for row in range(len(self)))

    def take(self, rows: np.ndarray, axis: int = 0) -> Strings:
        return Strings(self[row] for row in map(int, rows))

    def tolist(self) -> list[str]:
        return list(self)
