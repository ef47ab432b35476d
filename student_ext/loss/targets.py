"""Plain, mixed and dense targets: their checks, their dense meaning, and the reduction."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from student_ext.loss import checks
from student_ext.loss.options import Options


class MixedTarget(NamedTuple):
    """A few weighted labels for each row, both [B, T], for when [B, K] is too large."""

    labels: Tensor
    weights: Tensor


class Target(NamedTuple):
    """A checked target. Plain: labels [B]. Mixed: both [B, T]. Dense: weights [B, K]."""

    labels: Tensor | None
    weights: Tensor | None

    @staticmethod
    def parse(target: Any, rows: Tensor, classes: int, plain: bool = False) -> "Target":
        Target.check(target, rows, classes, plain)
        return Target.of(target)

    @staticmethod
    def check(target: Any, rows: Tensor, classes: int, plain: bool = False) -> None:
        """Require a target for `rows` [..., D]. With `plain`, only labels will do."""
        if isinstance(target, MixedTarget) and not plain:
            checks.check_integers("target.labels", target.labels, rows.device)
            checks.check_floats("target.weights", target.weights, rows.device)
            shape = target.labels.shape
            if shape[:-1] != rows.shape[:-1] or shape[-1] == 0 or target.weights.shape != shape:
                raise ValueError(
                    "target.labels and target.weights must both have shape "
                    f"[{checks.leading(rows)}, T] with T >= 1, but have {tuple(shape)} "
                    f"and {tuple(target.weights.shape)}"
                )
        elif isinstance(target, Tensor) and target.is_floating_point() and not plain:
            checks.check_floats("target", target, rows.device)
            if target.shape != (*rows.shape[:-1], classes):
                raise ValueError(
                    f"a {target.dtype} target holds a weight for each class and must have shape "
                    f"[{checks.leading(rows)}, {classes}], but has {tuple(target.shape)}; "
                    "labels must be integers"
                )
        else:
            checks.check_plain(target, rows)

    @staticmethod
    def of(target: Tensor | MixedTarget) -> "Target":
        """A target that has passed the check, with its leading dimensions flattened to B."""
        if isinstance(target, MixedTarget):
            labels, weights = target.labels.long(), target.weights.detach()
            return Target(checks.as_rows(labels), checks.as_rows(weights))
        if target.dtype != torch.int64:
            if target.is_floating_point():
                return Target(None, checks.as_rows(target.detach()))
            target = target.long()
        return Target(target if target.ndim == 1 else target.flatten(), None)

    def dense(self, classes: int, options: Options, dtype: torch.dtype) -> Tensor:
        """t [B, K], smoothed. An ignored slot adds nothing."""
        if self.labels is None:
            assert self.weights is not None
            t = self.weights.to(dtype)
        else:
            labels = checks.checked_labels(self.labels, classes, options.ignore_index)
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

    def without_ignored(self, rows: Tensor, ignore_index: int) -> Tensor:
        """`rows` [B, D] with zeros in the ignored ones, whatever those held."""
        if self.labels is None:
            return rows
        ignored = self.labels == ignore_index
        return rows.masked_fill((ignored if self.weights is None else ignored.all(1))[:, None], 0)

    def reduce(self, losses: Tensor, weight: Tensor | None, options: Options) -> Tensor:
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
