"""A model's verdicts on labelled samples, and the figures that follow from them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from student_ext.train.architecture.heads import Classifier
from student_ext.train.world import World

_BEST = 32  # classes that stand for a sample's whole distribution


class Verdicts(NamedTuple):
    labels: np.ndarray  # [N]
    places: np.ndarray  # [N] of the label among the k best classes; k if it is not among them
    best: np.ndarray  # [N, k] their probabilities, at a temperature of 1

    @property
    def right(self) -> np.ndarray:
        return self.places == 0

    def take(self, rows: slice | np.ndarray) -> Verdicts:
        return Verdicts(*(part[rows] for part in self))

    def accuracies(self, name: str) -> dict[str, float]:
        top1, top5 = (100 * float((self.places < k).mean()) for k in (1, 5))
        return {f"{name}_accuracy": top1, f"{name}_top5": top5}


def pooled(verdicts: Iterable[Verdicts]) -> Verdicts:
    return Verdicts(*map(np.concatenate, zip(*verdicts, strict=True)))


@torch.no_grad()
def judge(
    head: Classifier, batches: Iterable[tuple[np.ndarray, Tensor]], labels: np.ndarray, world: World
) -> Verdicts:
    """Of every rank's batches of rows and their features, in the order of the rows."""
    k, temperature = min(_BEST, head.num_classes), head.temperature.clone()
    head.temperature.fill_(1)
    found: list[tuple] = [(rows, *head.topk(features, k)) for rows, features in batches]
    head.temperature.copy_(temperature)
    rows = np.concatenate([part[0] for part in found])
    best, classes = (torch.cat([part[i] for part in found]).cpu().numpy() for i in (1, 2))
    places = ((classes == labels[rows, None]).cumsum(1) == 0).sum(1)
    rows, places, best = world.join(rows, places, best)
    return Verdicts(labels[rows], places, best).take(np.argsort(rows))
