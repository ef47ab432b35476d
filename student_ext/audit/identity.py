"""A fingerprint lets a verdict or a decision find its sample after the data has changed.

A fingerprint is a letter and 16 hexadecimal digits that hash the sample's content. The letter is
`v` for a feature vector and `s` for a picture or a text, and stops a spreadsheet from seeing a
number. Where several samples have the same content, each gets a suffix such as `-2of3`: it is the
second of three that also have the same label and the same id. Row numbers do not count as ids here,
as they change with every row that is added above.
"""

from __future__ import annotations

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from zipfile import ZipFile

import numpy as np

from student_ext.data import Split

PATTERN = r"([sv])([0-9a-f]{16})(?:-([0-9]{1,9})of([0-9]{1,9}))?"
_BLOCK = 1024  # samples that a thread reads at a time


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """Indexing this with a sample's position gives its fingerprint as text."""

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
        digests = b"".join(pool.map(partial(_hashes, _unscaled(samples)), blocks))
    hashes, numbered = np.frombuffer(digests, ">u8").astype(np.uint64), is_numbered(samples)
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


def is_numbered(samples: Split) -> bool:
    """Say whether the ids are row numbers, perhaps after the name of a shard."""
    in_shard = samples.sources and samples.sources[0].format in ("parquet", "saved")
    own_names = samples.array is not None or samples.path(0)
    return isinstance(samples.ids[0], np.integer) or bool(in_shard and not own_names)


def written(name: object) -> str:
    """Return a name as it comes back from a table. File names need not be valid UTF-8."""
    return str(name).encode(errors="backslashreplace").decode().strip()


def array_header(archive: ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and the type of an array in an .npz archive, without reading the array."""
    with archive.open(name) as file:
        first = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(file)
    return shape, dtype


def content(samples: Split, row: int) -> bytes:
    """Return the bytes that make up a sample. A picture that is missing has none."""
    if samples.texts is not None:
        return samples.texts[row].encode(errors="surrogatepass")
    if samples.array is not None:
        values = samples.array[row]
        return (values if samples.has_images else values.astype("<f4")).tobytes()
    try:
        return samples.blob(row)
    except OSError:
        return b""


def _unscaled(samples: Split) -> Split:
    """Return an archive's pictures with their stored pixels, as their scale depends on them all."""
    source = samples.sources[0] if samples.sources else None
    if not source or source.format != "npz" or not samples.has_images:
        return samples
    with ZipFile(source.path) as archive:
        name = next(n for n in archive.namelist() if n.lower() == f"{source.columns['array']}.npy")
        if array_header(archive, name)[1] == np.uint8:
            return samples
        with archive.open(name) as file:
            pixels = np.lib.format.read_array(file)
    return replace(samples, array=pixels[samples.rows])


def _hashes(samples: Split, rows: range) -> bytes:
    return b"".join(hashlib.sha256(content(samples, row)).digest()[:8] for row in rows)
