"""Batches of a split: sliced from memory, or decoded from disk by DataLoader workers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from student_ext.data import Split, UnreadableImage

from .inputs import Inputs

_SMALL = 64  # up to this side, images are shown whole; larger ones are cropped, as on ImageNet


class Batch(NamedTuple):
    rows: np.ndarray  # positions in the split
    x: Tensor  # normalised, on the device
    readable: np.ndarray  # a sample that is not is blank in x


class _Files(Dataset):
    def __init__(self, split: Split, shape: tuple[int, ...], random_crop: bool) -> None:
        from torchvision.transforms import v2

        side = shape[1]
        if side <= _SMALL:
            steps = [v2.Resize((side, side))]
        elif random_crop:
            steps = [v2.RandomResizedCrop(side, scale=(0.35, 1.0))]
        else:
            steps = [v2.Resize(round(side / 0.875)), v2.CenterCrop(side)]
        colour = v2.Grayscale() if shape[0] == 1 else v2.RGB()
        self.split, self.shape = split, shape
        self.transform = v2.Compose([colour, *steps, v2.PILToTensor()])

    def __getitem__(self, row: int) -> tuple[Tensor, str]:
        try:
            return self.transform(self.split.image(row)), ""
        except UnreadableImage as error:
            # A blank stands in, so that every rank keeps its batch size and its number of steps.
            return torch.zeros(self.shape, dtype=torch.uint8), str(error) or "unreadable"


class Feed:
    def __init__(self, split: Split, inputs: Inputs, device: torch.device, workers: int) -> None:
        if split.has_images != inputs.images:
            wanted, got = ("images", "vectors") if inputs.images else ("vectors", "images")
            raise ValueError(f"the model takes {wanted}, got {got}")
        self.split, self.inputs, self.device, self.workers = split, inputs, device, workers
        self.unreadable: dict[int, str] = {}  # row -> reason, as met so far

    @property
    def crops(self) -> bool:
        """Whether `random_crop` has an effect here."""
        return self.split.array is None and self.inputs.shape[1] > _SMALL

    def batches(self, rows: np.ndarray, size: int, random_crop: bool = False) -> Iterator[Batch]:
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        for part, (raw, errors) in zip(parts, self._raw(parts, random_crop), strict=True):
            readable = np.ones(len(part), bool)
            if any(errors):
                readable = np.array([not error for error in errors])
                self.unreadable |= {int(r): e for r, e in zip(part, errors, strict=True) if e}
            x = self.inputs.normalise(raw.to(self.device, non_blocking=True))
            yield Batch(part, x, readable)

    def readable_batches(self, rows: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, Tensor]]:
        for part, x, readable in self.batches(rows, size):
            if readable.all():
                yield part, x
            elif readable.any():
                yield part[readable], x[torch.from_numpy(readable)]

    def _raw(self, parts: list[np.ndarray], random_crop: bool) -> Iterator[tuple[Tensor, tuple]]:
        if self.split.array is None:
            yield from DataLoader(
                _Files(self.split, self.inputs.shape, random_crop),
                batch_sampler=parts,  # type: ignore[arg-type]
                num_workers=min(self.workers, len(parts) - 1) if parts else 0,
                pin_memory=self.device.type == "cuda",
            )
            return
        for part in parts:
            raw = torch.from_numpy(self.split.array[part])
            if raw.ndim > 2:
                raw = raw[:, None] if raw.ndim == 3 else raw.permute(0, 3, 1, 2)
            yield raw, ()
