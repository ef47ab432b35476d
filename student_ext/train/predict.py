"""A trained run's predictions for new samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from student_ext.data import Split, find_images, load
from student_ext.data.npz import checked_vectors

from . import rundir
from .feed import Feed
from .gradcam import draw_grad_cam
from .inputs import Inputs
from .network import Network
from .progress import console
from .settings import Settings
from .world import choose_device

COLUMNS = ("id", "label", "probability")
_MOST_PICTURES = 64


def _array(source: Path) -> np.ndarray:
    try:
        array = np.load(source, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{source} is not a plain .npy array: {error}") from None
    if array.ndim <= 2:
        return checked_vectors(array, str(source))
    if array.dtype != np.uint8 or array.shape[3:] not in ((), (3,)):
        raise ValueError(
            f"{source}: images must be uint8 [N, H, W] or [N, H, W, 3], "
            f"got {array.dtype} {list(array.shape)}"
        )
    return array


def _samples(source: Path) -> tuple[Split, Path | None]:
    """The samples, and the folder that their ids are relative to."""
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    if source.suffix.lower() == ".npz":
        data = load(source)
        return data.tests.get("test", data.train), None
    if source.suffix.lower() == ".npy":
        array = _array(source)
        return Split(np.arange(len(array)), np.full(len(array), -1), array=array), None
    split = find_images(source)
    return split, split.root


class Predictor:
    def __init__(self, run: str | Path, device: str = "auto", workers: int = 0) -> None:
        state = rundir.load_checkpoint(Path(run))
        # The weights come from the checkpoint, and may run on another machine than they grew on.
        settings = replace(Settings(**state["settings"]), pretrained=False, backend="auto")
        self.classes: list[str] = state["classes"]
        self.inputs, self.workers = Inputs(**state["inputs"]), workers
        self.batch_size = settings.batch_size
        self.network = Network(settings, self.inputs, len(self.classes), choose_device(device))
        self.network.load_state_dict(state["network"])
        self.network.eval()

    def _feed(self, split: Split) -> Feed:
        return Feed(split, self.inputs, self.network.device, self.workers)

    def rows(self, sources: Sequence[Path], k: int = 1) -> Iterator[tuple[str, str, float]]:
        """k rows of `COLUMNS` for each sample of these images, folders or arrays."""
        predicted = 0
        for split, root in [_samples(source) for source in sources]:
            feed = self._feed(split)
            for rows, x in feed.readable_batches(np.arange(len(split)), self.batch_size):
                probabilities, classes = (best.tolist() for best in self.network.predict(x, k))
                for row, *best in zip(rows, classes, probabilities, strict=True):
                    name = str(split.ids[row] if root is None else root / str(split.ids[row]))
                    yield from ((name, self.classes[c], p) for c, p in zip(*best, strict=True))
                predicted += len(rows)
            for reason in feed.unreadable.values():
                console.print(f"left out: {reason}")
        if not predicted:
            raise ValueError("none of the images could be read")

    def draw_grad_cam(self, sources: Sequence[Path], path: Path) -> None:
        if not self.inputs.images:
            raise ValueError("--gradcam needs a model of images; this one takes vectors")
        splits = [_samples(source)[0] for source in sources]
        if (count := sum(map(len, splits))) > _MOST_PICTURES:
            raise ValueError(f"--gradcam draws up to {_MOST_PICTURES} images, got {count:,}")
        batches = [
            x
            for split in splits
            for _, x in self._feed(split).readable_batches(np.arange(len(split)), len(split))
        ]
        if batches:
            draw_grad_cam(self.network, torch.cat(batches), self.classes, path)
