"""The audit of embeddings that the user already has."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from student_ext import StudentLoss

from .inputs import read_inputs
from .issues import LabelIssues
from .scores import LabelScores

EPOCHS = 10
_BATCH = 256
_FEWEST_STEPS = 8  # in an epoch: small data sets get small batches
_LEARNING_RATE = 4e-3
_HIDDEN = 256
_MOST_COMPONENTS = 128
_SAMPLES_A_COMPONENT = 32
_PROBE = 8192  # rows that fix the centre and the principal components
_BLOCK = 4096  # rows at a time outside training
_WORKSPACE = 64 << 20


def find_label_issues(
    features: Tensor | ArrayLike | Path,
    labels: Tensor | ArrayLike | Path,
    *,
    ids: ArrayLike | None = None,
    label_column: str | None = None,
    epochs: int = EPOCHS,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Callable[[range], Iterable[int]] = iter,
) -> LabelIssues:
    """Judge `labels` [N], numbers or names, by `features` [N, D]. Each may be a file's path.

    A Student head trains once on all the samples, and each label is scored after every epoch.
    `ids` default to those in the label file, or else to row numbers. `progress` wraps the range
    of epochs, as tqdm does.
    """
    if epochs < 1:
        raise ValueError(f"epochs must be at least 1, but is {epochs}")
    x, given, names = read_inputs(features, labels, ids, label_column)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but no GPU is visible")
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        scores = LabelScores(given.indices)
        _train(_Network(x).to(device), scores, len(given.classes), epochs, progress)
    return scores.issues(given.classes, names)


class _Network(nn.Module):
    """Row numbers -> the centred unit embedding plus a learnt correction that starts at zero.

    The correction sees only the leading principal components, fewer when samples are few. With all
    the dimensions of a wide embedding it would learn the wrong labels by heart within an epoch.
    """

    centre: Tensor
    components: Tensor

    def __init__(self, x: np.ndarray) -> None:
        super().__init__()
        self.x = x  # perhaps a mapped file; never copied whole
        count, width = x.shape
        self.dim = max(width, 16)
        probe = torch.from_numpy(x[torch.randperm(count)[:_PROBE].sort()[0].numpy()].astype(float))
        centre = probe.mean(0)
        self.scale = float(probe.sub_(centre).norm() / probe.numel() ** 0.5) or 1.0
        rank = min(count, width, _MOST_COMPONENTS, max(4, count // _SAMPLES_A_COMPONENT))
        probe = probe.div_(self.scale).float()
        components = torch.svd_lowrank(probe, rank)[2]
        self.register_buffer("centre", (centre / self.scale).float())
        self.register_buffer("components", components)
        last = nn.Linear(_HIDDEN, self.dim)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.correction = nn.Sequential(
            nn.Dropout(0.1),
            nn.Linear(rank, _HIDDEN),
            nn.BatchNorm1d(_HIDDEN),
            nn.ReLU(),
            nn.Dropout(0.3),
            last,
        )

    def forward(self, rows: Tensor) -> Tensor:
        x = torch.from_numpy(self.x[rows.numpy()].astype(float) / self.scale)
        x = x.float().to(self.centre.device) - self.centre
        unit = F.pad(F.normalize(x), (0, self.dim - x.shape[1]))
        return unit * self.dim**0.5 + self.correction(x @ self.components)


def _train(
    network: _Network,
    scores: LabelScores,
    num_classes: int,
    epochs: int,
    progress: Callable[[range], Iterable[int]],
) -> None:
    device, count = network.centre.device, len(scores.labels)
    labels = scores.labels.to(device)
    blocks = torch.arange(count).split(_BLOCK)
    # Unweighted, the robust loss gives up a rare class as noise; fully balanced, it learns the
    # wrong labels in that class.
    weight = labels.bincount(minlength=num_classes) ** -0.5
    head = StudentLoss(num_classes, network.dim, weight=weight, workspace=_WORKSPACE, device=device)
    with torch.no_grad():
        sums = torch.zeros_like(head.means)
        for rows in blocks:
            sums.index_add_(0, labels[rows], network.eval()(rows))
        # Entries of one size at any width, so that Adam turns the means at one speed.
        head.init_from_linear(F.normalize(sums) * (network.dim / 128) ** 0.5)

    # Batch norm needs two rows.
    steps = min(count // 2, max(_FEWEST_STEPS, math.ceil(count / _BATCH)))
    parameters = [*network.parameters(), *head.parameters()]
    optimiser = torch.optim.Adam(parameters, _LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * steps)
    for _ in progress(range(epochs)):
        network.train()
        for rows in torch.randperm(count).tensor_split(steps):
            optimiser.zero_grad()
            head(network(rows), labels[rows]).backward()
            optimiser.step()
            schedule.step()
        network.eval()
        with torch.no_grad():
            for rows in blocks:
                scores.update(rows, network(rows), head)
        scores.end_epoch(merge=False)
