"""What the plain and the sharded head both do with labelled features, outside the loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from student_ext import calibration, checks, density, precision, predict
from student_ext.state import HeadState
from student_ext.targets import Target


class Labelled(NamedTuple):
    rows: Tensor  # [N, D]
    held: Tensor  # bool [N]: the label is one of this head's classes
    labels: Tensor  # of the held rows, as positions in `means`


class Head(HeadState):
    @torch.no_grad()
    def calibrate(self, features: Tensor, labels: Tensor) -> float:
        """Fit the temperature on held-out data, store it, and return it."""
        rows, held, labels = self._labelled(features, labels)
        means, dof, options = self._classes().means, self.dof, self.options
        found = predict.label_logits(rows[held], means, dof, labels, options.scale)
        own = self._gather(found.new_zeros(len(rows)).masked_scatter(held, found)).sum(0)
        temperature = calibration.fit_temperature(
            lambda: predict.logit_tiles(rows, means, dof, options), own, self._gather
        )
        self.temperature.fill_(temperature)
        return temperature

    @torch.no_grad()
    def init_from_linear(self, weight: Tensor | torch.nn.Linear) -> None:
        """Point the means along the rows of a linear layer's weight [K, D]."""
        if isinstance(weight, torch.nn.Linear):
            weight = weight.weight
        checks.check_floats("weight", weight)
        shape = self.num_classes, self.dim
        if weight.shape != shape:
            raise ValueError(f"weight must have shape {shape}, but has {tuple(weight.shape)}")
        self.means.copy_(weight[self.classes.start : self.classes.stop])
        self.raw_dof.fill_(self._typical_raw_dof())

    @torch.no_grad()
    def init_from_features(self, features: Tensor, labels: Tensor) -> None:
        """Point each mean along its class's average unit feature. Absent classes keep theirs."""
        rows, held, labels = self._labelled(features, labels)
        if not rows.isfinite().all():
            raise ValueError("features hold NaN or inf")
        present, index = labels.unique(return_inverse=True)
        rows = density.unit(rows[held].to(precision.accumulator(rows)))
        sums = rows.new_zeros(len(present), self.dim).index_add_(0, index, rows)
        self.means[present] = density.unit(sums).to(self.means.dtype)
        self.raw_dof[present] = self._typical_raw_dof()

    def _typical_raw_dof(self) -> Tensor:
        """One value for the classes just set. With their random ones, the nearest mean can lose."""
        total = self._gather(
            self.raw_dof.abs().sum(dtype=precision.accumulator(self.raw_dof))
        ).sum()
        return (total / self.num_classes).to(self.raw_dof.dtype)

    def _gather(self, value: Tensor) -> Tensor:
        """`value` from every process that holds classes, stacked."""
        return value[None]

    def _all_rows(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Features [N, D] and labels [N], from every process."""
        return self._rows(features), Target.parse_labels(labels, features)

    def _labelled(self, features: Tensor, labels: Tensor) -> Labelled:
        rows, labels = self._all_rows(features, labels)
        labels, ignored = self._known(labels)
        if ignored.all():
            raise ValueError(f"none of the {len(labels)} rows has a label")
        labels = labels[~ignored] - self.classes.start
        held = (labels >= 0) & (labels < len(self.classes))
        return Labelled(rows[~ignored], held, labels[held])

    def _rows(self, features: Tensor) -> Tensor:
        checks.check_features(features, self.means)
        return features.flatten(0, -2)

    def _known(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Labels that are safe to index with, and where they were ignored."""
        labels = checks.checked_labels(labels, self.num_classes, self.ignore_index)
        ignored = labels == self.ignore_index
        return labels.masked_fill(ignored, 0), ignored

    def _check_k(self, k: int) -> None:
        checks.check_integer("k", k, 1)
        if k > self.num_classes:
            raise ValueError(f"k must be at most num_classes ({self.num_classes}), but is {k}")
