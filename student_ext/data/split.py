"""What every loader returns: splits of samples, and the files that they came from."""

from __future__ import annotations

import re
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from PIL.Image import Image

_SHOWN = 12  # classes in a summary
_NOT_UTF8 = re.compile("[\ud800-\udfff]")  # Python's stand-ins for such bytes in a file's name


@dataclass(frozen=True, eq=False)
class Source:
    """A file or folder that samples were read from, and how it was read.

    A sample's place is its first line (from 1) in the formats "csv", "listed" and "jsonl", its row
    (from 1) in "excel", its record (from 0) in "json", "parquet" and "saved", and its key in "tar".
    In all other formats, its id is its place.
    """

    path: Path
    format: str
    places: Any = None  # the place of each row
    first: int = 0  # the value of `Split.rows` for its first row
    columns: dict[str, str] = field(default_factory=dict)  # such as {"label": "species"}
    headings: tuple[str, ...] = ()  # the name of each field of a row, by position
    header: int = 0  # the line or row of the headings, or 0 if there is none
    encoding: str = ""
    separator: str = ""
    quoted: bool = True  # False if a quote in this table is an ordinary character
    sheet: str = ""
    pictures: dict[str, Callable[[int], bytes]] = field(default_factory=dict)  # by column and row
    named: tuple[str, ...] = ()  # the columns of class numbers for which the file has names
    classes: Sequence[str] = ()  # in their order, where a published data set fixes them
    left_out: Counter[str] = field(default_factory=Counter)  # rows or files, by reason


def source_of(sources: Sequence[Source], row: int) -> Source:
    return sources[bisect(sources, row, key=lambda source: source.first) - 1]


@dataclass(frozen=True, eq=False)
class Split:
    """Samples held in `array` or `texts`, or pictures in shards or at `root / ids[i]`."""

    ids: np.ndarray  # [N] row numbers in the source, names or paths; a subset keeps them
    labels: np.ndarray  # [N] int64, -1 for none; a reader gives the classes' names, "" for none
    clean_labels: np.ndarray | None = None  # [N] int64, where the true labels are known
    array: np.ndarray | None = None  # uint8 [N, H, W] or [N, H, W, 3]; float32 [N, D]
    root: Path = Path()
    texts: np.ndarray | None = None  # [N]
    rows: np.ndarray | None = None  # [N] rows of all the sources, from 0; `load` always sets them
    sources: tuple[Source, ...] = ()  # `load` always sets these too

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_images(self) -> bool:
        return self.texts is None and (self.array is None or self.array.ndim > 2)

    def subset(self, indices: ArrayLike) -> Split:
        """The samples at these positions, or under this boolean mask."""
        index = np.asarray(indices)
        if index.dtype == bool and index.shape == (len(self),) and index.all():
            return self  # a copy of every sample could fill the memory
        rows = np.arange(len(self))[index if index.size else index.astype(np.int64)]
        each = {key: v for key, v in vars(self).items() if isinstance(v, np.ndarray)}
        taken: dict[str, Any] = {key: values.take(rows, 0) for key, values in each.items()}
        return replace(self, **taken)

    def origin(self, index: int) -> tuple[Source, Any]:
        """The source of sample `index`, and its place there."""
        source, row = self._row(index)
        return source, self.ids[index] if source.places is None else source.places[row]

    def _row(self, index: int) -> tuple[Source, int]:
        row = index if self.rows is None else int(self.rows[index])
        source = source_of(self.sources, row)
        return source, row - source.first

    def path(self, index: int) -> Path | None:
        """The file of sample `index`, if it has one of its own."""
        packed = self.sources and self.sources[0].columns.get("path") in self.sources[0].pictures
        held = packed or self.array is not None or self.texts is not None
        return None if held else self.root / str(self.ids[index])

    def blob(self, index: int) -> bytes:
        """The stored bytes of a picture that is in a file or a shard. Raises OSError."""
        if path := self.path(index):
            return path.read_bytes()
        source, row = self._row(index)
        return source.pictures[source.columns["path"]](row)

    def image(self, index: int) -> Image:
        """Sample `index` as a picture: RGB, or L for a grey array. Raises UnreadableImage."""
        from PIL.Image import fromarray

        from .images import read_image

        if not self.has_images:
            raise ValueError("these samples are feature vectors or texts, not images")
        if self.array is not None:
            return fromarray(self.array[index])
        return read_image(self.path(index) or str(self.ids[index]), lambda: self.blob(index))


@dataclass(frozen=True, eq=False)
class Data:
    train: Split
    classes: list[str]  # the name of each label
    kind: str  # the layout or data set, such as "folder", "npz" or "cifar10"
    tests: dict[str, Split] = field(default_factory=dict)  # "test" first; may be empty
    unlabelled: Split | None = None  # training rows without a label, which `train` lacks
    source: Path | None = None
    left_out: dict[str, int] = field(default_factory=dict)  # rows or files, by reason

    def summary(self) -> str:
        """What was read, in a few lines."""
        splits = {"train": self.train, **self.tests, "unlabelled": self.unlabelled}
        counts = np.bincount(self.train.labels, minlength=len(self.classes))
        classes = [
            f"{_shown(name)} ({counts[i]:,})" for i, name in enumerate(self.classes[:_SHOWN])
        ]
        parts = {
            **choices(self.train, *self.tests.values()),
            "rows": [f"{len(split):,} {name}" for name, split in splits.items() if split],
            f"{len(counts):,} classes": classes + ["..."] * (len(counts) > _SHOWN),
            "left out": [f"{count:,} {why}" for why, count in self.left_out.items() if count],
        }
        lines = [f"  {title}: {', '.join(items)}" for title, items in parts.items() if items]
        return "\n".join([f"Read {self.source or 'data'} as {self.kind}", *lines])


def choices(*splits: Split) -> dict[str, list[str]]:
    """The sheets and columns that were read from tables, and the encodings other than UTF-8."""
    tables = [source for split in splits for source in split.sources if source.places is not None]
    made = {f"encoding = {s.encoding}" for s in tables if s.encoding not in ("", "utf-8")}
    made |= {f"sheet = {s.sheet!r}" for s in tables if s.sheet}
    columns = [f"{role} = {name!r}" for s in tables[:1] for role, name in s.columns.items()]
    return {"read with": sorted(made), "columns": columns}


def _shown(name: str) -> str:
    return name if name.isprintable() and "," not in name else repr(name)


def strings(items: Iterable[str]) -> np.ndarray:
    """Pack strings into one array, with no object for each.

    A list costs about 60 bytes an item on top of the text, and a forked DataLoader worker copies
    every page whose reference counts it touches.
    """
    items, odd = map(str, items), []

    def packable() -> Iterator[str]:
        for item in items:
            if not item.isascii() and _NOT_UTF8.search(item):
                odd.append(item)
                break
            yield item

    packed = np.fromiter(packable(), np.dtypes.StringDType())
    return np.array([*packed, *odd, *items], object) if odd else packed


def named_files(source: Source, paths: Iterable[str], names: ArrayLike) -> Split:
    """The pictures at `paths` in the source's folder, each with the name of its class."""
    return Split(strings(paths), np.asarray(names, object), root=source.path, sources=(source,))
