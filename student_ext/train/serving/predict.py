"""What `student-ext predict` makes of its sources."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from student_ext.data import InputError, Split
from student_ext.progress import console

from .model import Model

COLUMNS = ("id", "label", "probability")
_MOST_PICTURES = 64


def table(
    model: Model, splits: Sequence[Split], k: int, workers: int
) -> Iterator[tuple[str, str, float]]:
    """k rows of `COLUMNS` for each sample. Unreadable images are named, and left out."""
    feeds = [model.feed(split, workers) for split in splits]
    for feed in feeds:
        for row, best in model.rank(feed, k):
            name = str(feed.split.path(row) or feed.split.ids[row])
            yield from ((name, label, round(p, 6)) for label, p in best)
        for reason in feed.unreadable.values():
            console().print(f"left out: {reason}")
    if all(len(feed.unreadable) == len(feed.split) for feed in feeds):
        raise InputError("none of the images could be read")


def explain(model: Model, splits: Sequence[Split], path: Path) -> None:
    from student_ext.train.report.plots import draw_grad_cam  # slow to import

    if (kind := model.preprocessing.kind) != "images":
        raise InputError(f"--gradcam needs a model of images; this one takes {kind}")
    if (count := sum(map(len, splits))) > _MOST_PICTURES:
        raise InputError(f"--gradcam draws up to {_MOST_PICTURES} images, got {count:,}")
    batches = [
        x[readable]
        for split in splits
        for x, readable in model.feed(split).batches([np.arange(len(split))])
    ]
    if len(x := torch.cat(batches)):
        draw_grad_cam(model.network, x, model.classes, path)
