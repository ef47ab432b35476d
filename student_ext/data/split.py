"""What every loader returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from .labels.classes import Labels
from .strings import Strings

if TYPE_CHECKING:
    from pandas import DataFrame
    from PIL.Image import Image

_SHOWN = 12  # classes in a summary


@dataclass(frozen=True, eq=False)
class Split:
    """Samples held in `array` or `texts`, or pictures read from `shards` or `root / ids[i]`."""

    ids: np.ndarray | Strings  # [N] row numbers in the source, names or paths; a subset keeps them
    labels: np.ndarray  # [N] int64; -1 for no label
    clean_labels: np.ndarray | None = None  # [N] int64, where the true labels are known
    array: np.ndarray | None = None  # uint8 [N, H, W] or [N, H, W, 3]; float32 [N, D]
    root: Path = Path()
    texts: Strings | None = None
    rows: np.ndarray | None = None  # [N] places in the source, from 0; `load` always sets them
    shards: Callable[[int, str], Image] | None = None  # from a sample's row and id

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_images(self) -> bool:
        return self.texts is None and (self.array is None or self.array.ndim > 2)

    def subset(self, indices: ArrayLike) -> Split:
        """The samples at these positions, or under this boolean mask."""
        index = np.asarray(indices)
        rows = np.arange(len(self))[index if index.size else index.astype(np.int64)]
        each = {key: v for key, v in vars(self).items() if isinstance(v, np.ndarray | Strings)}
        taken: dict[str, Any] = {key: values.take(rows, 0) for key, values in each.items()}
        return replace(self, **taken)

    def where(self, mask: np.ndarray) -> Split:
        """The samples under a mask, with no copy if that is all of them."""
        return self if mask.all() else self.subset(mask)

    def path(self, index: int) -> Path | None:
        """The file of sample `index`, if it has one of its own."""
        held = self.array is not None or self.texts is not None or self.shards is not None
        return None if held else self.root / str(self.ids[index])

    def image(self, index: int) -> Image:
        """Sample `index` as a picture: RGB, or L for a grey array. Raises UnreadableImage."""
        from PIL.Image import fromarray

        from .samples.images import read_image

        if path := self.path(index):
            return read_image(path)
        if self.shards is not None and self.rows is not None:
            return self.shards(int(self.rows[index]), str(self.ids[index]))
        if self.array is None or not self.has_images:
            raise ValueError("these samples are feature vectors or texts, not images")
        return fromarray(self.array[index])


@dataclass(frozen=True, eq=False)
class Data:
    train: Split
    classes: list[str]  # the name of each label
    kind: str  # the layout or data set, such as "folder", "npz" or "cifar10"
    tests: dict[str, Split] = field(default_factory=dict)  # "test" first; may be empty
    unlabelled: Split | None = None  # training rows without a label, which `train` lacks
    source: Path | None = None
    columns: dict[str, str] = field(default_factory=dict)  # such as {"label": "species"}
    left_out: dict[str, int] = field(default_factory=dict)  # rows or files, by reason
    table: Callable[[], DataFrame] | None = None  # reads a list again, in the order of `rows`

    def summary(self) -> str:
        """What was read, in a few lines."""
        splits = {"train": self.train, **self.tests, "unlabelled": self.unlabelled}
        counts = np.bincount(self.train.labels, minlength=len(self.classes))
        classes = [
            f"{_shown(name)} ({counts[i]:,})" for i, name in enumerate(self.classes[:_SHOWN])
        ]
        parts = {
            "columns": [f"{role} = {name!r}" for role, name in self.columns.items()],
            "rows": [f"{len(split):,} {name}" for name, split in splits.items() if split],
            f"{len(counts):,} classes": classes + ["..."] * (len(counts) > _SHOWN),
            "left out": [f"{count:,} {why}" for why, count in self.left_out.items() if count],
        }
        lines = [f"  {title}: {', '.join(items)}" for title, items in parts.items() if items]
        return "\n".join([f"Read {self.source or 'data'} as {self.kind}", *lines])


def _shown(name: str) -> str:
    return name if name.isprintable() and "," not in name else repr(name)


def joined(parts: dict[str, Data]) -> Data:
    """The part called "train", with the other parts' samples as its tests, matched by name."""
    data, tests, left_out = parts["train"], dict(parts["train"].tests), Counter[str]()
    for name, part in parts.items():
        left_out.update(part.left_out)
        if name != "train":
            if name in tests:
                left_out[f"{name} rows that --test-data replaces"] = len(tests[name])
            labels = Labels(part.train.labels, part.classes).within(data.classes, f"{name} split")
            tests[name] = replace(part.train, labels=labels)
    return replace(data, tests=tests, left_out=dict(left_out))
