"""The audit of embeddings."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from student_ext.data import COLUMN_OPTIONS, InputError, Split, column_scale

from .duplicates import Duplicates, Known
from .identity import fingerprints
from .inputs import load_features
from .issues import LabelIssues
from .neighbours import nearest
from .outliers import outliers
from .rows import Rows, head_at_averages
from .samples import pooled
from .scores import LabelScores

EPOCHS = 7
_BATCH = 256
_FEWEST_STEPS = 16  # in an epoch: small data sets get small batches
_LEARNING_RATE = 4e-3
_HIDDEN = 256
_MOST_COMPONENTS = 128
_SAMPLES_A_COMPONENT = 32
_PROBE = 8192  # rows that fix the principal components

Progress = Callable[[range], Iterable[int]]


def find_label_issues(
    features: Tensor | ArrayLike | Path,
    labels: Tensor | ArrayLike | Path,
    *,
    ids: ArrayLike | None = None,
    epochs: int = EPOCHS,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress = iter,
    **columns: str | None,
) -> LabelIssues:
    """Judge `labels` [N], numbers or names, by `features` [N, D]. Each may be a file's path.

    A Student head trains once on all the samples, and each label is scored after every epoch.
    `ids` default to those in the label file, or else to row numbers. `progress` wraps the range
    of epochs, as tqdm does. `columns`, such as `label_column`, are those of `data.load`.
    """
    if unknown := columns.keys() - COLUMN_OPTIONS:
        raise TypeError(f"find_label_issues() got an unexpected keyword argument {min(unknown)!r}")
    data = load_features(features, labels, ids, **columns)
    samples = pooled(data)
    rows = scaled(samples, features if isinstance(features, str | Path) else "features", device)
    issues = audit_rows(Known(samples, rows), {}, data.classes, epochs, seed, progress)
    return replace(issues, fingerprints=fingerprints(samples))


def chosen_device(device: str | torch.device | None) -> torch.device:
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InputError(f"device is {device}, but no GPU is visible")
    return device


def scaled(samples: Split, source: object, device: str | torch.device | None) -> Rows:
    """Put a user's own features, whose columns may be in different units, on one scale."""
    assert samples.array is not None
    centre, scale = column_scale(samples.array, samples.labels, source, samples.rows)
    return Rows(samples.array, centre, scale, chosen_device(device))


def audit_rows(
    train: Known,
    tests: dict[str, Known],
    classes: list[str],
    epochs: int,
    seed: int,
    progress: Progress,
) -> LabelIssues:
    """Find every kind of issue in `train`, and its copies in each of `tests`."""
    samples, rows = train.samples, train.rows
    if epochs < 1:
        raise InputError(f"epochs must be at least 1, but is {epochs}")
    gpus = [rows.device] if rows.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        scores = LabelScores(samples.labels)
        _train(_Network(rows).to(rows.device), scores, len(classes), epochs, progress)
        neighbours = nearest(rows)
        strays, typicality = outliers(rows, scores.labels, len(classes), neighbours.others)
        duplicates = Duplicates(train, neighbours)
        copies = duplicates.copies_in(tests) if tests else None
    return replace(
        scores.issues(classes, samples.ids),
        near_duplicate_group=duplicates.groups(),
        test_copies=copies,
        is_outlier_issue=strays,
        outlier_score=typicality,
    )


class _Network(nn.Module):
    """Maps row numbers to the centred unit embedding plus a learnt correction that starts at zero.

    The correction sees only the leading principal components, fewer when samples are few. With all
    the dimensions of a wide embedding it would learn the wrong labels by heart within an epoch.
    """

    def __init__(self, rows: Rows) -> None:
        super().__init__()
        self.rows, self.dim = rows, max(rows.width, 16)
        count = len(rows)
        rank = min(count, rows.width, _MOST_COMPONENTS, max(4, count // _SAMPLES_A_COMPONENT))
        self.components = torch.svd_lowrank(rows.sample(_PROBE), rank)[2]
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
        x = self.rows(rows)
        unit = F.pad(F.normalize(x), (0, self.dim - x.shape[1]))
        return unit * self.dim**0.5 + self.correction(x @ self.components)


def _train(
    network: _Network, scores: LabelScores, num_classes: int, epochs: int, progress: Progress
) -> None:
    labelled = (scores.labels >= 0).nonzero()[:, 0]
    labels, count = scores.labels.to(network.rows.device), len(labelled)
    head = head_at_averages(network.eval(), scores.labels, num_classes)
    with torch.no_grad():
        # Entries of one size at any width, so that Adam turns the means at one speed.
        head.means.copy_(F.normalize(head.means) * (network.dim / 128) ** 0.5)

    @torch.no_grad()
    def score() -> None:
        for rows in network.rows.blocks():
            scores.update(rows, network.eval()(rows), head)
        scores.end_epoch(merge=False)

    # Batch norm needs two rows.
    steps = min(count // 2, max(_FEWEST_STEPS, math.ceil(count / _BATCH)))
    parameters = [*network.parameters(), *head.parameters()]
    optimiser = torch.optim.Adam(parameters, _LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * steps)
    score()  # the class averages have learnt none of a labeller's bias
    for _ in progress(range(epochs)):
        network.train()
        for rows in labelled[torch.randperm(count)].tensor_split(steps):
            optimiser.zero_grad()
            head(network(rows), labels[rows]).backward()
            optimiser.step()
            schedule.step()
        score()
