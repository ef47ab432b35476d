"""Fingerprints, by which verdicts and decisions find their sample after the data has changed.

A fingerprint is a letter and 16 hexadecimal digits that hash the sample's content. The letter is
`v` for a feature vector and `s` for a picture or a text, and stops a spreadsheet from seeing a
number. Where several samples have the same content, each gets a suffix such as `-2of3`: it is the
second of three that also have the same label and the same id. Row numbers do not count as ids here,
as they change with every row that is added above.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from student_ext.data import Split

PATTERN = r"([sv])([0-9a-f]{16})(?:-([0-9]{1,9})of([0-9]{1,9}))?"
_BLOCK = 1024  # samples that a thread reads at a time


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """The fingerprint of each sample, which indexing gives as text."""

    letter: str
    numbered: bool  # the ids are row numbers, and not names
    hashes: np.ndarray  # [N] uint64
    shared: np.ndarray  # [N] whether another sample has the same content
    copy: np.ndarray  # [N] from 1, among the samples of the same content, label and id
    copies: np.ndarray  # [N] how many of those there are

    def __getitem__(self, row: int) -> str:
        suffix = f"-{self.copy[row]}of{self.copies[row]}" if self.shared[row] else ""
        return f"{self.letter}{self.hashes[row]:016x}{suffix}"


def fingerprints(samples: Split) -> Fingerprints:
    """Read every sample once, without decoding it."""
    import pandas as pd

    rows = range(len(samples))
    with ThreadPoolExecutor(8) as pool:
        blocks = (rows[start : start + _BLOCK] for start in rows[::_BLOCK])
        hashes = np.frombuffer(b"".join(pool.map(partial(_hashes, samples), blocks)), ">u8")
    hashes, numbered = hashes.astype(np.uint64), is_numbered(samples.ids)
    shared = pd.Series(hashes).duplicated(keep=False).to_numpy()
    twins = np.flatnonzero(shared)
    names = [0 if numbered else written(samples.ids[row]) for row in twins]
    keys = {"hash": hashes[twins], "label": samples.labels[twins], "name": names}
    alike = pd.DataFrame(keys).groupby(list(keys))
    copy, copies = np.ones((2, len(samples)), np.int32)
    copy[twins] += alike.cumcount().to_numpy()
    copies[twins] = copy[twins] + alike.cumcount(ascending=False).to_numpy()
    letter = "s" if samples.has_images or samples.texts is not None else "v"
    return Fingerprints(letter, numbered, hashes, shared, copy, copies)


def is_numbered(ids: Iterable[object]) -> bool:
    """Say whether the ids are row numbers."""
    return isinstance(ids, np.ndarray)


def written(name: object) -> str:
    """Return a name as it comes back from a table. File names need not be valid UTF-8."""
    return str(name).encode(errors="backslashreplace").decode().strip()


def content(samples: Split, row: int) -> bytes:
    """Return the bytes that make up a sample. A file that is missing has none."""
    if samples.texts is not None:
        return samples.texts[row].encode(errors="surrogatepass")
    if samples.array is not None:
        return samples.array[row].astype("u1" if samples.has_images else "<f4").tobytes()
    try:
        return path.read_bytes() if (path := samples.path(row)) else samples.image(row).tobytes()
    except OSError:
        return b""


def _hashes(samples: Split, rows: range) -> bytes:
    return b"".join(hashlib.sha256(content(samples, row)).digest()[:8] for row in rows)
