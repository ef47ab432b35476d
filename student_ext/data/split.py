"""What every loader returns."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from .strings import Strings

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled samples, held in `array` or streamed from the files `root / ids[i]`."""

    ids: np.ndarray | Strings  # [N] row numbers in the source, or paths; a subset keeps them
    labels: np.ndarray  # [N] int64
    clean_labels: np.ndarray | None = None  # [N] int64, where the true labels are known
    array: np.ndarray | None = None  # uint8 [N, H, W] or [N, H, W, 3]; float32 [N, D]
    root: Path = Path()

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_images(self) -> bool:
        return self.array is None or self.array.ndim > 2

    def subset(self, indices: ArrayLike) -> Split:
        """The samples at these positions, or under this boolean mask."""
        index = np.asarray(indices)
        rows = np.arange(len(self))[index if index.size else index.astype(np.int64)]
        return replace(
            self,
            ids=self.ids.take(rows),
            labels=self.labels[rows],
            clean_labels=None if self.clean_labels is None else self.clean_labels[rows],
            array=None if self.array is None else self.array[rows],
        )

    def image(self, index: int) -> Image:
        """Sample `index` as a picture: RGB, or L for a grey array. Raises UnreadableImage."""
        from PIL.Image import fromarray

        from .images import read_image

        if self.array is None:
            return read_image(self.root / str(self.ids[index]))
        if not self.has_images:
            raise ValueError("these samples are feature vectors, not images")
        return fromarray(self.array[index])


@dataclass(frozen=True, eq=False)
class Data:
    train: Split
    classes: list[str]  # the name of each label
    kind: str  # the layout or data set, such as "folder", "npz" or "cifar10"
    tests: dict[str, Split] = field(default_factory=dict)  # "test" first; may be empty


class UnreadableImage(OSError):
    """A file that is missing, or that holds no picture."""
