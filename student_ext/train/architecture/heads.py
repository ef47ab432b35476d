"""What the trainer asks of a head, and the baselines beside the Student head."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from student_ext import MixedTarget, StudentLoss, base_loss
from student_ext.data import InputError
from student_ext.selection import rank_of_label
from student_ext.train.presets import base_of
from student_ext.train.settings import Settings

IGNORE = -100


class Classifier(Protocol):
    """A module with `StudentLoss`'s methods of these names, whose call gives the mean loss."""

    num_classes: int
    temperature: Tensor
    regularizer: Any

    def parameters(self) -> Iterator[nn.Parameter]: ...
    def backend_for(self, features: Tensor) -> str | None: ...
    def init_from_features(self, features: Tensor, labels: Tensor) -> None: ...
    def topk(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]: ...
    def label_rank(self, features: Tensor, labels: Tensor) -> Tensor: ...


def _dense(target: Tensor | MixedTarget, classes: int) -> Tensor:
    """Target weights [B, K]; an ignored label has none."""
    if isinstance(target, MixedTarget):
        labels, weights = target.labels, target.weights
    else:
        labels, weights = target[:, None], torch.ones(len(target), 1, device=target.device)
    empty = weights.new_zeros(len(labels), classes)
    return empty.scatter_add(1, labels.clamp_min(0), weights * (labels != IGNORE))


class LogitHead(nn.Module):
    """A head that forms its [B, K] logits, under any base loss."""

    temperature: Tensor

    def __init__(self, classes: int, base: Any, smoothing: float) -> None:
        super().__init__()
        self.num_classes, self.base, self.smoothing = classes, base, smoothing
        self.regularizer: Callable[[Tensor, Tensor], Tensor] | None = None
        self.register_buffer("temperature", torch.ones(()))

    def logits(self, features: Tensor) -> Tensor:
        raise NotImplementedError

    def backend_for(self, features: Tensor) -> None:
        """It has no kernels of its own."""

    def init_from_features(self, features: Tensor, labels: Tensor) -> None:
        """A baseline keeps its usual start."""

    def _terms(self, logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The logits that the base loss takes, and a further loss for each row."""
        return logits, logits.new_zeros(len(logits))

    def forward(self, features: Tensor, target: Tensor | MixedTarget) -> Tensor:
        logits = self.logits(features).float()
        weights = _dense(target, logits.shape[1])
        scores, rows = self._terms(logits, weights)
        if self.regularizer is not None:
            rows = rows + self.regularizer(logits, weights.argmax(1))
        counted = weights.sum(1) > 0
        loss = base_loss(scores, target, base=self.base, label_smoothing=self.smoothing)
        return loss + (rows * counted).sum() / counted.sum().clamp_min(1)

    def probabilities(self, features: Tensor) -> Tensor:
        return (self.logits(features) / self.temperature).softmax(1)

    def topk(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        probabilities, classes = self.probabilities(features).topk(k)
        return probabilities, classes

    def label_rank(self, features: Tensor, labels: Tensor) -> Tensor:
        return rank_of_label(self.logits(features), labels)


class LinearHead(LogitHead):
    def __init__(self, classes: int, dim: int, base: Any, settings: Settings) -> None:
        super().__init__(classes, base, settings.smoothing)
        self.linear = nn.Linear(dim, classes)

    def logits(self, features: Tensor) -> Tensor:
        return self.linear(features)


class GaussianHead(LogitHead):
    """The large-margin Gaussian mixture (GM) loss of Wan et al. 2018."""

    def __init__(self, classes: int, dim: int, base: Any, settings: Settings) -> None:
        super().__init__(classes, base, settings.smoothing)
        self.margin, self.center_weight = settings.margin, settings.center_weight
        self.means = nn.Parameter(nn.init.xavier_uniform_(torch.empty(classes, dim)))
        self.log_variance = nn.Parameter(torch.zeros(classes, dim), settings.covariance)

    def _log_scale(self) -> Tensor:
        return self.log_variance.sum(1) / 2

    def logits(self, features: Tensor) -> Tensor:
        x, precision = features.float(), torch.exp(-self.log_variance)
        with torch.autocast(x.device.type, enabled=False):  # the three terms nearly cancel
            squares = x.square() @ precision.T + (self.means.square() * precision).sum(1)
            return x @ (self.means * precision).T - squares / 2 - self._log_scale()

    def _terms(self, logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        labelled = -(logits + self._log_scale()) * weights  # t_k d_k
        return logits - self.margin * labelled, -self.center_weight * (logits * weights).sum(1)

    def center_distance(self, features: Tensor, labels: Tensor) -> Tensor:
        squares = (features - self.means[labels]).square()
        return (squares * torch.exp(-self.log_variance[labels])).sum(1) / 2


def build_head(settings: Settings, classes: int, dim: int, device: torch.device) -> Classifier:
    if settings.head != "student":
        kind = LinearHead if settings.head == "linear" else GaussianHead
        return kind(classes, dim, base_of(settings), settings).to(device)
    names = ("margin", "center_weight", "form", "backend")
    options = {name: getattr(settings, name) for name in names}
    options |= {"base": base_of(settings), "label_smoothing": settings.smoothing}
    options |= {"negatives": settings.negatives or None, "sparse": settings.negatives > 0}
    options |= {"use_prior": settings.tempered and not settings.balanced}
    head: Any
    if settings.sharded:
        from student_ext.distributed import ShardedStudentLoss

        head = ShardedStudentLoss(classes, dim, device=device, **options)
    else:
        head = StudentLoss(classes, dim, **options).to(device)
    try:
        head.backend_for(torch.zeros(2, dim, device=device))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"--backend {settings.backend}: {error}") from error
    return head
