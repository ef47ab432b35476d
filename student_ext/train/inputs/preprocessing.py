"""What a model takes in, and the way there from a sample. Saved with the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from student_ext.data import InputError, Split, UnreadableImage, column_scale
from student_ext.encoders import Encoder, ImageEncoder

if TYPE_CHECKING:
    from PIL.Image import Image

SMALL = 64  # up to this side, images are no photos


@dataclass(frozen=True)
class Preprocessing:
    shape: tuple[int, ...]  # (channels, side, side), (D,) for vectors, or () for texts
    mean: tuple[float, ...] = (0.0,)  # of each channel in [0, 1], or of each coordinate
    std: tuple[float, ...] = (1.0,)
    resize: int = 0  # a picture's side before its centre is cropped
    squash: bool = True  # both sides, or else the shorter one
    interpolation: str = "bilinear"

    @property
    def kind(self) -> str:
        return {0: "texts", 1: "vectors", 3: "images"}[len(self.shape)]

    @property
    def crops(self) -> bool:
        return self.kind == "images" and not (self.squash and self.resize == self.shape[1])

    def check(self, split: Split) -> None:
        got = "images" if split.has_images else "vectors" if split.texts is None else "texts"
        if got != self.kind:
            raise InputError(f"the model takes {self.kind}, got {got}")
        if got == "vectors" and split.array is not None and split.array.shape[1:] != self.shape:
            size = split.array.shape[1]
            raise InputError(f"the model takes vectors of size {self.shape[0]}, got {size}")

    def pixels(self, random_crop: bool = False) -> Callable[[Image], Tensor]:
        """From a picture of any size to uint8 of the model's shape."""
        from torchvision.transforms import InterpolationMode, v2

        side, mode = self.shape[1], InterpolationMode(self.interpolation)
        if random_crop and self.crops:
            steps = [v2.RandomResizedCrop(side, scale=(0.35, 1.0), interpolation=mode)]
        else:
            steps = [self._resized, *[v2.CenterCrop(side)] * self.crops]
        colour = v2.Grayscale() if self.shape[0] == 1 else v2.RGB()
        return v2.Compose([colour, *steps, v2.PILToTensor()])

    def _resized(self, picture: Image) -> Image:
        """The width first, as in an export. Pillow's own order depends on its version."""
        from PIL.Image import Resampling

        shorter, method = min(picture.size), Resampling[self.interpolation.upper()]
        width, height = (self.resize * n // (n if self.squash else shorter) for n in picture.size)
        return picture.resize((width, picture.height), method).resize((width, height), method)

    @cached_property
    def _constants(self) -> dict[torch.device, tuple[Tensor, Tensor]]:
        return {}  # copying them to a GPU in every step would wait for it

    def normalise(self, raw: Tensor) -> Tensor:
        """uint8 images [..., C, side, side] or vectors [..., D], as the model takes them."""
        x = raw.float()
        if x.device not in self._constants:
            self._constants[x.device] = x.new_tensor(self.mean), x.new_tensor(self.std)
        mean, std = self._constants[x.device]
        if self.kind == "vectors":
            return (x - mean) / std
        return (x / 255 - mean[:, None, None]) / std[:, None, None]


def grey(rgb: Tensor) -> Tensor:
    """Pillow's conversion of [B, 3, H, W] in whole numbers, which float32 holds exactly."""
    red, green, blue = rgb.float().split(1, dim=1)
    return ((19595 * red + 38470 * green + 7471 * blue + 32768) / 65536).floor()


def of_encoder(encoder: Encoder) -> Preprocessing:
    """That with which the published weights were evaluated."""
    if not isinstance(encoder, ImageEncoder):
        return Preprocessing(())
    own = encoder.preprocessing
    if own["crop_mode"] == "border":
        raise InputError(f"{encoder.name} pads its pictures, which is not supported")
    mean, std = (tuple(map(float, own[key])) for key in ("mean", "std"))
    resize, squash = math.floor(encoder.size / own["crop_pct"]), own["crop_mode"] == "squash"
    return Preprocessing(encoder.shape, mean, std, resize, squash, own["interpolation"])


def framing(side: int, arrays: bool) -> dict:
    """Arrays and small images are shown whole; photos are cropped, as on ImageNet."""
    whole = arrays or side <= SMALL
    return {"resize": side if whole else round(side / 0.875), "squash": whole}


def _sample(split: Split, count: int = 64) -> list[np.ndarray]:
    """Readable pictures from all over the split, each [H, W, C]."""

    def pictures() -> Iterator[np.ndarray]:
        for index in np.random.default_rng(0).permutation(len(split))[: 16 * count]:
            try:
                picture = split.image(index)
            except UnreadableImage:
                continue
            picture.thumbnail((512, 512))
            yield np.atleast_3d(np.asarray(picture))

    found = list(islice(pictures(), count))
    if not found:
        raise InputError(f"found no readable training image; the first is {split.ids[0]}")
    return found


def _all_grey(pictures: list[np.ndarray]) -> bool:
    return all((picture == picture[..., :1]).all() for picture in pictures)


def look_at(split: Split) -> tuple[bool, int]:
    """Whether the images are grey, and their usual side, up to 512."""
    pictures = _sample(split)
    return _all_grey(pictures), int(np.median([max(picture.shape[:2]) for picture in pictures]))


def measure(split: Split, side: int) -> Preprocessing:
    """The preprocessing that standardises this split."""
    if split.array is not None and not split.has_images:
        centre, scale = column_scale(split.array, split.labels)
        return Preprocessing((len(centre),), tuple(centre.tolist()), tuple(scale.tolist()))
    pictures = _sample(split)
    channels = 1 if _all_grey(pictures) else 3
    thinned = [p[:: 1 + len(p) // 64, :: 1 + len(p) // 64, :channels] for p in pictures]
    pixels = torch.from_numpy(np.concatenate([p.reshape(-1, channels) for p in thinned]) / 255)
    mean, std = tuple(pixels.mean(0).tolist()), tuple(pixels.std(0).clamp_min(0.01).tolist())
    frame = framing(side, split.array is not None)
    return Preprocessing((channels, side, side), mean, std, **frame)
