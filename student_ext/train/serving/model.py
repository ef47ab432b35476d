"""A run's model, ready to predict."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from student_ext.data import InputError, Split, UnreadableImage
from student_ext.data.images import upright_rgb
from student_ext.data.split import strings
from student_ext.encoders import TextEncoder, load_encoder
from student_ext.train.architecture.network import Network
from student_ext.train.inputs.feed import Feed, Samples
from student_ext.train.inputs.preprocessing import Preprocessing
from student_ext.train.settings import Settings
from student_ext.train.storage import checkpoint, rundir
from student_ext.train.world import choose_device

_BATCH = 64


class Prediction(NamedTuple):
    label: str
    probability: float


class UnfinishedRun(UserWarning):
    """The model is that of an earlier epoch than its run's last."""


def load(run: str | Path, device: str = "cpu") -> Model:
    """The model that `student-ext train` left in the directory `run`. It needs no network."""
    run = Path(run)
    state = checkpoint.read(run)
    # The model may run on another machine than it grew on.
    settings = replace(Settings(**state["settings"]), backend="auto", sharded=False, amp=False)
    if (done := len(state["history"])) < settings.epochs:
        message = f"{run} is unfinished, at epoch {done} of {settings.epochs}; --resume ends it"
        warnings.warn(message, UnfinishedRun, stacklevel=2)
    preprocessing, classes = Preprocessing(**state["preprocessing"]), state["classes"]
    with torch.random.fork_rng([]):
        encoder = load_encoder(run / rundir.ENCODER) if settings.encoder else None
        network = Network(settings, preprocessing, len(classes), choose_device(device), encoder)
    checkpoint.load_weights(run, state, network)
    return Model(network, preprocessing, classes).requires_grad_(False).eval()


class Model(nn.Module):
    """Maps a `transform`ed batch to the calibrated probabilities [B, K] of `classes`."""

    def __init__(self, network: Network, preprocessing: Preprocessing, classes: list[str]) -> None:
        super().__init__()
        self.network, self.preprocessing, self.classes = network, preprocessing, classes

    def forward(self, x: Samples) -> Tensor:
        head: Any = self.network.head  # not a sharded one
        return head.probabilities(self.network.features(x))

    def transform(self, sample: Any) -> Samples:
        """A PIL image to [C, side, side]; vectors to a tensor; a list of texts to their tokens."""
        own = self.preprocessing
        if isinstance(encoder := self.network.encoder, TextEncoder):
            return encoder.transform([sample] if isinstance(sample, str) else sample)
        if own.kind == "vectors":
            return own.normalise(torch.as_tensor(sample))
        return own.normalise(own.pixels()(upright_rgb(sample)))

    def predict(self, samples: Any) -> list[Prediction]:
        """The best class of each path of a picture, each text, or each row of an array."""
        feed = self.feed(self._split(samples))
        found = [best for _, (best,) in self.rank(feed)]
        if feed.unreadable:
            raise UnreadableImage(next(iter(feed.unreadable.values())))
        return found

    def feed(self, split: Split, workers: int = 0) -> Feed:
        network = self.network
        return Feed(split, self.preprocessing, network.device, workers, network.encoder)

    def rank(self, feed: Feed, k: int = 1) -> Iterator[tuple[int, list[Prediction]]]:
        """Each readable row, and its k best classes."""
        count = len(feed.split)
        parts = [np.arange(first, min(first + _BATCH, count)) for first in range(0, count, _BATCH)]
        for rows, (x, readable) in zip(parts, feed.batches(parts), strict=True):
            probabilities, classes = (t.cpu().numpy()[readable] for t in self.network.predict(x, k))
            for row, best, p in zip(rows[readable].tolist(), classes, probabilities, strict=True):
                if not np.isfinite(p).all():
                    raise InputError(
                        f"sample {feed.split.ids[row]} has no finite probabilities: its values "
                        "are NaN, or far beyond those of the training data"
                    )
                yield row, list(map(Prediction, (self.classes[c] for c in best), p.tolist()))

    def _split(self, samples: Any) -> Split:
        if isinstance(samples, str | os.PathLike):
            samples = [samples]
        rows, labels = np.arange(len(samples)), np.full(len(samples), -1)
        if self.preprocessing.kind == "texts":
            if not all(isinstance(text, str) for text in samples):
                raise InputError("the model takes texts: give strings")
            return Split(rows, labels, texts=strings(samples))
        if all(isinstance(path, str | os.PathLike) for path in samples):
            return Split(strings(map(os.fspath, samples)), labels)
        return Split(rows, labels, array=_array(samples))


def _array(samples: Sequence) -> np.ndarray:
    array = np.asarray(samples)
    if array.ndim == 2 and array.dtype.kind in "biuf":
        return array.astype(float)
    if array.dtype != np.uint8 or array.ndim < 3 or array.shape[3:] not in ((), (3,)):
        raise InputError(
            "expected paths, vectors [N, D], or uint8 images [N, H, W] or [N, H, W, 3]; "
            f"got {array.dtype} {list(array.shape)}"
        )
    return array
