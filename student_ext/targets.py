"""Plain, mixed and dense targets: their checks, their dense meaning, and the reduction."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from student_ext.checks import check_floats, check_tensor, checked_labels

if TYPE_CHECKING:
    from student_ext.options import Options

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class MixedTarget(NamedTuple):
    """A few weighted labels for each row, both [B, T], for when [B, K] is too large."""

    labels: Tensor
    weights: Tensor


class Target(NamedTuple):
    """A checked target. Plain: labels [B]. Mixed: both [B, T]. Dense: weights [B, K]."""

    labels: Tensor | None
    weights: Tensor | None

    @staticmethod
    def parse(target: Tensor | MixedTarget, rows: Tensor, classes: int) -> "Target":
        """Check `target` against `rows` [..., D], and flatten the leading dimensions to B."""
        if isinstance(target, MixedTarget):
            labels, weights = _as_int64("target.labels", target.labels, rows), target.weights
            check_floats("target.weights", weights, rows.device)
            shape = labels.shape
            if shape[:-1] != rows.shape[:-1] or shape[-1] == 0 or weights.shape != shape:
                raise ValueError(
                    "target.labels and target.weights must both have shape "
                    f"[{_dims(rows)}, T] with T >= 1, but have {tuple(shape)} "
                    f"and {tuple(weights.shape)}"
                )
            return Target(labels.flatten(0, -2), weights.detach().flatten(0, -2))
        if isinstance(target, Tensor) and target.is_floating_point():
            check_floats("target", target, rows.device)
            if target.shape != (*rows.shape[:-1], classes):
                raise ValueError(
                    f"a {target.dtype} target holds a weight for each class and must have shape "
                    f"[{_dims(rows)}, {classes}], but has {tuple(target.shape)}; "
                    "labels must be integers"
                )
            return Target(None, target.detach().flatten(0, -2))
        return Target(Target.parse_labels(target, rows), None)

    @staticmethod
    def parse_labels(target: Tensor, rows: Tensor) -> Tensor:
        labels = _as_int64("target", target, rows)
        if labels.shape != rows.shape[:-1]:
            raise ValueError(
                f"an integer target must have shape [{_dims(rows)}], but has {tuple(labels.shape)}"
            )
        return labels if labels.ndim == 1 else labels.flatten()

    def dense(self, classes: int, options: "Options", dtype: torch.dtype) -> Tensor:
        """t [B, K], smoothed. An ignored slot adds nothing."""
        if self.labels is None:
            assert self.weights is not None
            t = self.weights.to(dtype)
        else:
            labels = checked_labels(self.labels, classes, options.ignore_index)
            labels = labels[:, None] if self.weights is None else labels
            weights = torch.ones_like(labels) if self.weights is None else self.weights
            ignored = labels == options.ignore_index
            weights = weights.to(dtype).masked_fill(ignored, 0)
            t = weights.new_zeros(labels.shape[0], classes)
            t = t.scatter_add(1, labels.masked_fill(ignored, 0), weights)
        smoothing = options.label_smoothing
        return (1 - smoothing) * t + smoothing / classes if smoothing else t

    def strongest(self, ignore_index: int) -> Tensor:
        """y = argmax t, lowest index first, [B], with no [B, K] tensor; ignored rows stay so."""
        if self.labels is None:
            assert self.weights is not None
            return self.weights.argmax(1)
        if self.weights is None:
            return self.labels
        ignored = self.labels == ignore_index
        same = self.labels[:, :, None] == self.labels[:, None, :]
        merged = (same * self.weights.masked_fill(ignored, 0)[:, None, :]).sum(2)
        best = merged.amax(1, keepdim=True)
        labels = self.labels.masked_fill(merged != best, torch.iinfo(torch.int64).max).amin(1)
        return labels.masked_fill(~(best[:, 0] > 0), 0).masked_fill(ignored.all(1), ignore_index)

    def reduce(self, losses: Tensor, weight: Tensor | None, options: "Options") -> Tensor:
        """Drop the ignored rows of `losses` [B], and reduce as `F.cross_entropy` does."""
        shares = torch.ones_like(losses)
        if self.labels is not None:
            ignored = self.labels == options.ignore_index
            if self.weights is not None:
                ignored = ignored.all(1)
            elif weight is not None:
                shares = weight[self.labels.clamp(0, weight.shape[0] - 1)].to(losses.dtype)
            losses, shares = losses.masked_fill(ignored, 0), shares.masked_fill(ignored, 0)
        if options.reduction == "none":
            return losses
        if options.reduction == "sum":
            return losses.sum()
        count = shares.sum()
        return losses.sum() * count.reciprocal().masked_fill(count == 0, 0)


def _as_int64(name: str, labels: Tensor, rows: Tensor) -> Tensor:
    check_tensor(name, labels, rows.device)
    if labels.dtype == torch.int64:
        return labels
    if labels.dtype not in _INTEGERS:
        raise TypeError(f"{name} must hold integer labels, not {labels.dtype}")
    return labels.long()


def _dims(rows: Tensor) -> str:
    return ", ".join(str(size) for size in rows.shape[:-1])
