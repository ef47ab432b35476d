"""What a model takes in, and the way there from a raw batch. Saved with the model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from student_ext.data import Split, UnreadableImage


@dataclass(frozen=True)
class Inputs:
    shape: tuple[int, ...]  # (channels, side, side), or (D,) for vectors
    mean: tuple[float, ...]  # of each channel in [0, 1], or of each coordinate
    std: tuple[float, ...]

    @property
    def images(self) -> bool:
        return len(self.shape) == 3

    def normalise(self, raw: Tensor) -> Tensor:
        """uint8 images [B, C, H, W] or vectors [B, D], as the model takes them."""
        x = raw.float()
        mean, std = x.new_tensor(self.mean), x.new_tensor(self.std)
        if not self.images:
            if x.shape[1:] != self.shape:
                raise ValueError(
                    f"the model takes vectors of size {self.shape[0]}, got {list(x.shape[1:])}"
                )
            return (x - mean) / std
        if x.ndim != 4:
            raise ValueError("the model takes images, got feature vectors")
        if x.shape[1] > self.shape[0]:
            x = x.mean(1, keepdim=True)
        if x.shape[2:] != self.shape[1:]:
            x = F.interpolate(x, self.shape[1:], mode="bilinear", antialias=True)
        return (x / 255 - mean[:, None, None]) / std[:, None, None]


def _sample(split: Split, count: int = 64) -> list[np.ndarray]:
    """Readable pictures from all over the split, each [H, W, C]."""

    def pictures() -> Iterator[np.ndarray]:
        for index in np.random.default_rng(0).permutation(len(split))[: 16 * count]:
            try:
                yield np.atleast_3d(np.asarray(split.image(index)))
            except UnreadableImage:
                continue

    found = list(islice(pictures(), count))
    if not found:
        raise ValueError(f"found no readable training image; the first is {split.ids[0]}")
    return found


def _grey(pictures: list[np.ndarray]) -> bool:
    return all((picture == picture[..., :1]).all() for picture in pictures)


def look_at(split: Split) -> tuple[bool, int]:
    """Whether the images are grey, and their usual side."""
    pictures = _sample(split)
    return _grey(pictures), int(np.median([max(picture.shape[:2]) for picture in pictures]))


def measure(split: Split, side: int) -> Inputs:
    """Inputs that standardise this split."""
    if split.array is not None and not split.has_images:
        rows = split.array[:: max(1, len(split) // 50_000)].astype(np.float64)
        mean = rows.mean(0)
        # One scale for all coordinates keeps the geometry of an embedding.
        std = float((rows - mean).std()) or 1.0
        return Inputs((len(mean),), tuple(mean.tolist()), (std,))
    pictures = _sample(split)
    channels = 1 if _grey(pictures) else 3
    thinned = [p[:: 1 + len(p) // 64, :: 1 + len(p) // 64, :channels] for p in pictures]
    pixels = torch.from_numpy(np.concatenate([p.reshape(-1, channels) for p in thinned]) / 255)
    spread = pixels.std(0).clamp_min(0.01)
    return Inputs((channels, side, side), tuple(pixels.mean(0).tolist()), tuple(spread.tolist()))
