"""Features may not fit in memory, so they are read a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from student_ext import StudentLoss

BLOCK = 4096  # rows at a time
WORKSPACE = 64 << 20


@dataclass(frozen=True)
class Rows:
    """Calling this with row numbers gives `(x - centre) / scale`, in float32 on `device`."""

    x: np.ndarray  # [N, D]; perhaps a mapped file, and never copied whole
    centre: np.ndarray
    scale: np.ndarray
    device: torch.device

    def __len__(self) -> int:
        return len(self.x)

    def __call__(self, rows: Tensor) -> Tensor:
        x = (self.x[rows.numpy()].astype(float) - self.centre) / self.scale
        return torch.from_numpy(x).float().to(self.device)

    @property
    def width(self) -> int:
        return self.x.shape[1]

    def blocks(self) -> tuple[Tensor, ...]:
        return torch.arange(len(self)).split(BLOCK)

    def sample(self, count: int) -> Tensor:
        return self(torch.randperm(len(self))[:count].sort()[0])


@torch.no_grad()
def head_at_averages(
    features: Callable[[Tensor], Tensor], labels: Tensor, num_classes: int
) -> StudentLoss:
    """Return a head whose means point at their classes' features, which `features` gives by row."""
    rows = (labels >= 0).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows))]
    rows = rows[labels[rows].argsort(stable=True)]
    sizes, first = labels[rows].bincount(minlength=num_classes), features(rows[:1])
    # Unweighted, the robust loss gives up a rare class as noise; fully balanced, it learns the
    # wrong labels in that class.
    weight = sizes.clamp(min=1) ** -0.5
    head = StudentLoss(
        num_classes,
        first.shape[1],
        form="bounded",
        weight=weight,
        workspace=WORKSPACE,
        device=first.device,
    )
    head.raw_dof.fill_(head.raw_dof.abs().mean())  # one value, however many blocks follow
    # Each block holds whole classes, but for what one class has beyond a block.
    starts = (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
    kept = torch.arange(len(rows)) - starts < BLOCK
    counts = (starts[kept] // BLOCK).unique_consecutive(return_counts=True)[1]
    for block in rows[kept].split(counts.tolist()):
        head.init_from_features(features(block), labels[block].to(first.device))
    return head
