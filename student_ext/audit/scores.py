"""Each label's margin over its rival, averaged over the epochs, in O(N) memory.

    margin = cos_y - cos of the best other class      how well the label fits
    lead   = cos of the best class - of the second    how clear the sample is, whatever its label

A model fits wrong labels late, so the average remembers what the last epoch has forgotten.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import Tensor

from student_ext import StudentLoss
from student_ext.loss import density

from .flags import flag
from .issues import LabelIssues
from .model_faults import has_learnt

if TYPE_CHECKING:
    from student_ext.distributed import ShardedStudentLoss

FORMAT = 1


class LabelScores:
    """Scores the given `labels` [N] while a Student head trains, sharded or not.

    A negative label marks an unlabelled sample, which only gets a suggestion.
    """

    def __init__(self, labels: Tensor | ArrayLike) -> None:
        self.labels = torch.as_tensor(labels).long().cpu().clamp(min=-1)
        if self.labels.ndim != 1:
            raise ValueError(f"labels must have shape [N], but have {tuple(self.labels.shape)}")
        count = len(self.labels)
        self._sums = torch.zeros(count, 3)  # margin, lead, epochs seen
        self._rivals = torch.full((count,), -1)
        # This epoch's share stays on the features' device, so that no step waits for it.
        self._epoch = torch.zeros(count, 3), self._rivals.clone(), self.labels

    @torch.no_grad()
    def update(
        self, rows: Tensor | ArrayLike, features: Tensor, head: StudentLoss | ShardedStudentLoss
    ) -> None:
        """Record the `features` [B, D] of the samples at positions `rows` [B], for this epoch."""
        # Not inference tensors, which could not be changed outside that mode.
        with torch.inference_mode(False):
            values, rivals, labels = (part.to(features.device) for part in self._epoch)
        self._epoch = values, rivals, labels
        rows = torch.as_tensor(rows).to(features.device, torch.int64, non_blocking=True)
        if rows.shape != features.shape[:1]:
            raise ValueError(f"rows has shape {tuple(rows.shape)}, for {len(features)} features")
        given = labels[rows]
        first, second = head.topk(features, 2)[1].unbind(1)
        own, best, next_best = _cosines(features, head, (given.clamp(min=0), first, second))
        margin = own - torch.where(first == given, next_best, best)
        found = torch.stack([margin, best - next_best, torch.ones_like(margin)], 1)
        # A step that overflowed in half precision counts as not seen.
        values[rows] = torch.where(margin.isfinite()[:, None], found, 0)
        rivals[rows] = torch.where(first == given, second, first)

    def end_epoch(self, merge: bool = True) -> None:
        """Add this epoch to the averages. With `merge`, every rank must call it."""
        values, rivals, _ = self._epoch
        if merge and dist.is_available() and dist.is_initialized():
            # A group that was started without naming a backend may serve the GPU alone.
            device = "cpu" if "cpu:" in dist.get_backend_config() else "cuda"
            values, rivals = values.to(device), rivals.to(device)
            dist.all_reduce(values)
            dist.all_reduce(rivals, dist.ReduceOp.MAX)
        seen = values[:, 2:].cpu()
        self._sums += values.cpu() / seen.clamp(min=1)
        self._rivals.copy_(torch.where(seen[:, 0] > 0, rivals.cpu(), self._rivals))
        self._epoch[0].zero_()
        self._epoch[1].fill_(-1)

    def issues(self, classes: Sequence[str], ids: np.ndarray | None = None) -> LabelIssues:
        """Return the verdict on every label. A sample that was never seen is not flagged."""
        epochs = self._sums[:, 2].numpy()
        if not (seen := epochs > 0).any():
            raise ValueError("no label has a score: call update, then end_epoch")
        margin, lead = self._sums[:, :2].numpy().T / np.maximum(epochs, 1)
        given = self.labels.numpy()
        predicted = np.where((margin < 0) | (given < 0), self._rivals.numpy(), given)
        judged, flagged = seen & (given >= 0), np.zeros(len(given), bool)
        if learnt := has_learnt(given[judged], predicted[judged], epochs.max()):
            flagged[judged] = flag(margin[judged], lead[judged], given[judged], predicted[judged])
        return LabelIssues(
            ids=np.arange(len(given)) if ids is None else ids,
            is_label_issue=flagged,
            label_quality=np.where(given < 0, np.nan, _quality(margin, judged)),
            given_label=given,
            predicted_label=predicted,
            classes=list(classes),
            has_learnt=learnt,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the scores of the finished epochs, for a checkpoint."""
        return {"format": FORMAT, "sums": self._sums.clone(), "rivals": self._rivals.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format") != FORMAT:
            raise ValueError(f"the label scores have format {state.get('format')}, not {FORMAT}")
        if len(state["sums"]) != len(self.labels):
            raise ValueError(
                f"the scores are of {len(state['sums'])} labels, not {len(self.labels)}"
            )
        self._sums.copy_(state["sums"])
        self._rivals.copy_(state["rivals"])


def _cosines(
    features: Tensor, head: StudentLoss | ShardedStudentLoss, columns: Sequence[Tensor]
) -> list[Tensor]:
    """Return each row's cosine to the mean of its class in each of `columns` [B]."""
    if not isinstance(head, StudentLoss):  # other ranks hold the means
        return [1 - head.center_distance(features, c).float() / head.options.scale for c in columns]
    # The head's distance keeps its digits near 0, which costs as much as a sweep of 200 classes.
    rows = density.unit_features(features.float(), head.constants)
    means = (head.means.index_select(0, classes).float() for classes in columns)
    shortest = head.constants.shortest or 1e-30
    return [(rows * mean).sum(1) / mean.norm(dim=1).clamp(min=shortest) for mean in means]


def _quality(margin: np.ndarray, judged: np.ndarray) -> np.ndarray:
    """Put margins on a scale of 0 to 1, where one of the usual size gives 0.05 or 0.95."""
    margin = margin.astype(np.float64)
    usual = np.median(np.abs(margin[judged])) if judged.any() else 0
    return 0.5 + 0.5 * margin / np.hypot(margin, usual / 2 or 1)
