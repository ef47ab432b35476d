"""What an epoch trains on: Self-Filtering's selection, and the corrections on top of it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from student_ext.data import Split
from student_ext.selection import SelfFilter
from student_ext.train.architecture.heads import Classifier
from student_ext.train.inputs.feed import send
from student_ext.train.settings import Settings
from student_ext.train.world import World

_NONE = -1


def _rank(head: Any, features: Tensor, labels: Tensor) -> Tensor:
    """The label's better rank, with the class prior or without it.

    Either alone would drop the hard samples of some classes: the rare ones, or the common ones.
    """
    ranks = head.label_rank(features, labels)
    if getattr(head, "use_prior", False):
        head.use_prior = False
        ranks = ranks.minimum(head.label_rank(features, labels))
        head.use_prior = True
    return ranks


class Selection:
    def __init__(self, settings: Settings, split: Split, classes: int, held: np.ndarray) -> None:
        self.settings, self.split, self.trained = settings, split, ~held
        self.filter = SelfFilter(
            split.labels, classes, warmup=settings.select_after, window=settings.window
        )
        self.corrections = np.full(len(split), _NONE)
        self._guesses: list[tuple[np.ndarray, np.ndarray]] = []  # rows, and their confident classes

    def watches(self, epoch: int) -> bool:
        """Whether the predictions after this epoch, counted from 1, reach any selection."""
        settings = self.settings
        selection, between = divmod(epoch - settings.select_after, settings.select_interval)
        in_time = -settings.window < selection and epoch < settings.epochs
        return settings.filters and in_time and not between

    def observe(self, head: Classifier, rows: np.ndarray, features: Tensor) -> None:
        ranks = _rank(head, features, send(self.split.labels[rows], features.device))
        blank = ~features.any(1)  # it says nothing of the sample, whichever class wins
        self.filter.update_ranks(rows, ranks.masked_fill(blank, head.num_classes))
        if self.settings.relabel:
            confidence, predicted = (best[:, 0].cpu().numpy() for best in head.topk(features, 1))
            confident = (confidence >= self.settings.threshold) & ~blank.cpu().numpy()
            self._guesses.append((rows[confident], predicted[confident]))

    def end_epoch(self, epoch: int, world: World) -> None:
        kept = self.filter.end_epoch()  # with nothing observed, it stays as it is
        if not self.watches(epoch):
            return
        self.corrections.fill(_NONE)  # made afresh, so a wrong correction does not stick
        for guesses in world.gather(self._guesses):
            for rows, predicted in guesses:
                self.corrections[rows] = predicted
        self.corrections[kept] = _NONE
        self._guesses = []

    def labels(self) -> np.ndarray:
        return np.where(self.corrections == _NONE, self.split.labels, self.corrections)

    def labelled_and_dropped(self) -> tuple[np.ndarray, np.ndarray]:
        labelled = self.filter.kept | (self.corrections != _NONE)
        return np.flatnonzero(labelled & self.trained), np.flatnonzero(~labelled & self.trained)

    def figures(self) -> dict[str, float]:
        """Of the current selection; its quality, in percent, where the true labels are known."""
        kept, clean = self.filter.kept & self.trained, self.split.clean_labels
        relabelled = (self.corrections != _NONE) & self.trained
        figures: dict[str, float] = {"kept": int(kept.sum())}
        if self.settings.relabel:
            figures["relabelled"] = int(relabelled.sum())
        if clean is not None:
            right = (self.split.labels == clean) & self.trained
            hits = 100 * int((kept & right).sum())
            figures["selection_precision"] = hits / int(kept.sum())
            figures["selection_recall"] = hits / max(1, int(right.sum()))
            figures["selection_f1"] = 2 * hits / int(kept.sum() + right.sum())
            if relabelled.any():
                correct = (self.corrections == clean)[relabelled]
                figures["relabel_accuracy"] = 100 * float(correct.mean())
        return figures

    def state_dict(self) -> dict[str, Any]:
        return {"filter": self.filter.state_dict(), "corrections": torch.tensor(self.corrections)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.filter.load_state_dict(state["filter"])
        self.corrections = state["corrections"].numpy().copy()
