"""Batches of a split: sliced from memory, tokenised, or decoded by DataLoader workers."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from student_ext.data import Split, UnreadableImage
from student_ext.encoders import Encoder, TextEncoder

from .preprocessing import Preprocessing, grey

# A batch as a backbone takes it, on the device: a tensor, or a text encoder's dict of tensors.
Samples = Any


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """A copy on the device, made without waiting for it."""
    tensor = torch.as_tensor(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(
        device, non_blocking=device.type == "cuda"
    )


class Feed:
    def __init__(
        self,
        split: Split,
        preprocessing: Preprocessing,
        device: torch.device,
        workers: int = 0,
        encoder: Encoder | None = None,
    ) -> None:
        preprocessing.check(split)
        self.split, self.preprocessing, self.encoder = split, preprocessing, encoder
        self.device, self.workers = device, workers
        self.unreadable: dict[int, str] = {}  # row -> reason, as met so far
        self._idle: list[tuple[list, DataLoader]] = []  # two passes may run side by side

    def batches(
        self, parts: list[np.ndarray], seed: int | None = None
    ) -> Iterator[tuple[Samples, np.ndarray]]:
        """For each array of rows, the samples and which were readable. A seed crops at random."""
        for part, x in zip(parts, self._samples(parts, seed), strict=True):
            yield x, np.array([row not in self.unreadable for row in part.tolist()])

    def _samples(self, parts: list[np.ndarray], seed: int | None) -> Iterator[Samples]:
        texts, array, own = self.split.texts, self.split.array, self.preprocessing
        if texts is not None:
            assert isinstance(self.encoder, TextEncoder)
            for part in parts:
                tokens = self.encoder.transform([texts[row] for row in part])
                yield {name: send(values, self.device) for name, values in tokens.items()}
        elif array is not None and array.ndim == 2:
            yield from (own.normalise(send(array[part], self.device)) for part in parts)
        elif array is not None and array.shape[1:3] == own.shape[1:] and not own.crops:
            for part in parts:
                raw = send(array[part], self.device)
                raw = raw[:, None] if raw.ndim == 3 else raw.permute(0, 3, 1, 2)
                yield own.normalise(grey(raw) if raw.shape[1] > own.shape[0] else raw)
        elif parts:
            yield from (own.normalise(send(raw, self.device)) for raw in self._decode(parts, seed))

    def _decode(self, parts: list[np.ndarray], seed: int | None) -> Iterator[Tensor]:
        tasks, loader = self._idle.pop() if self._idle else self._loader(len(parts))
        tasks[:] = [(part, None if seed is None else seed + i) for i, part in enumerate(parts)]
        for done, (raw, errors) in enumerate(loader, 1):
            self.unreadable |= errors
            if done == len(parts):  # a caller need not ask for more than there is
                self._idle.append((tasks, loader))
            yield raw

    def _loader(self, batches: int) -> tuple[list, DataLoader]:
        """A list of tasks, and workers that do them in each pass."""
        tasks: list = []
        workers = min(self.workers, batches - 1)
        return tasks, DataLoader(
            # A copy has no tensors on the device, which a spawned worker could not be sent.
            _Pictures(self.split, replace(self.preprocessing)),
            batch_size=None,
            sampler=tasks,
            num_workers=workers,
            persistent_workers=workers > 0,
            # Any other start would run the caller's script again.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # or a loader's first pass would draw from the run's
        )


class _Pictures(Dataset):
    def __init__(self, split: Split, preprocessing: Preprocessing) -> None:
        self.split, self.shape = split, preprocessing.shape
        self.plain, self.random = preprocessing.pixels(), preprocessing.pixels(random_crop=True)

    def __getitem__(self, task: tuple[np.ndarray, int | None]) -> tuple[Tensor, dict[int, str]]:
        rows, seed = task
        # A blank stands in for an unreadable picture, so that every rank keeps its batch size.
        pixels, errors = torch.zeros(len(rows), *self.shape, dtype=torch.uint8), {}
        transform = self.plain if seed is None else self.random
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed or 0)
            for place, row in enumerate(rows.tolist()):
                try:
                    pixels[place] = transform(self.split.image(row))
                except UnreadableImage as error:
                    errors[row] = str(error) or "unreadable"
        return pixels, errors
