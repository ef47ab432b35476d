"""The Student loss as a module, which replaces a linear layer and its cross-entropy."""

import torch
from torch import Tensor

from student_ext import backends, bases, checks, functional, predict
from student_ext.backends import fused
from student_ext.common import Head
from student_ext.options import WORKSPACE, Options
from student_ext.regularizers import Regularizer
from student_ext.targets import MixedTarget, Target


class StudentLoss(Head):
    """Class means with Student-t densities around them, and the loss that trains them.

    Args:
        num_classes: K, at least 2.
        dim: D, the width of the features.
        base: a name in `bases.NAMES`, for weights that suit K and the form; a `bases` object; or
            a function from log-probabilities [B, K] to losses [B, K], which runs eagerly.
        margin: how much the distance to the labelled class is stretched, in the loss only.
        center_weight: the weight of that distance as a term of its own.
        form: "bounded", as in the authors' code, or "paper", as in the printed equations.
        weight, label_smoothing, ignore_index, reduction: as in `F.cross_entropy`.
        backend: "eager", "triton", "native", or "auto" for the fastest one present.
        workspace: the bytes that a fused backend may spend on [B, classes] tiles.
        regularizer: `regularizers.Confidence()` or `regularizers.WarmupConfidence()`.
    """

    def __init__(
        self,
        num_classes: int,
        dim: int,
        base: bases.BaseLike = "ce",
        margin: float = 0.1,
        center_weight: float = 0.05,
        form: str = "bounded",
        weight: Tensor | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        reduction: str = "mean",
        backend: str = "auto",
        *,
        workspace: int = WORKSPACE,
        regularizer: Regularizer | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = Options(
            base=base,
            margin=margin,
            center_weight=center_weight,
            form=form,
            label_smoothing=label_smoothing,
            ignore_index=ignore_index,
            reduction=reduction,
            backend=backend,
            workspace=workspace,
            regularizer=regularizer,
        )
        checks.check_integer("num_classes", num_classes, 2)
        super().__init__(num_classes, range(num_classes), dim, options, weight, device, dtype)

    def forward(self, features: Tensor, target: Tensor | MixedTarget) -> Tensor:
        """The loss of `features` [..., D] for labels [...], weights [..., K] or a MixedTarget."""
        options = self._current_options(may_wait=not self.training)
        return functional.evaluate(features, self._classes(), target, options)

    def backend_for(self, features: Tensor) -> str:
        """The backend that `forward` would run on these features."""
        return backends.choose(self.options, self._rows(features))

    def logits(self, features: Tensor) -> Tensor:
        """z [..., K], without margin or temperature."""
        checks.check_features(features, self.means)
        return predict.logits(features, self._classes().means, self.dof, self.options.scale)

    def probabilities(self, features: Tensor) -> Tensor:
        """softmax(z / temperature), [..., K]."""
        return (self.logits(features) / self.temperature).softmax(-1)

    @torch.no_grad()
    def topk(self, features: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """The k largest probabilities and their classes, both [..., k], with no [B, K] tensor."""
        self._check_k(k)
        rows, means = self._rows(features), self._classes().means
        p, classes = predict.topk(rows, means, self.dof, k, self.options, self.temperature)
        return p.view(*features.shape[:-1], k), classes.view(*features.shape[:-1], k)

    def center_distance(self, features: Tensor, target: Tensor | MixedTarget) -> Tensor:
        """d_y [...], the distance to the mean of the strongest label; 0 in ignored rows."""
        rows = self._rows(features)
        labels = Target.parse(target, features, self.num_classes).strongest(self.ignore_index)
        labels, ignored = self._known(labels)
        d = predict.center_distance(rows, self._classes().means[labels], self.options.scale)
        return d.masked_fill(ignored, 0).view(features.shape[:-1])

    @torch.no_grad()
    def label_rank(self, features: Tensor, labels: Tensor) -> Tensor:
        """How many classes beat the label, int64 [...]: 0 is top-1, and ignored rows give 0."""
        rows, labels = self._rows(features), Target.parse_labels(labels, features)
        backend = backends.choose(Options(backend=self.backend), rows)
        if backend == "eager":
            labels, ignored = self._known(labels)
            rank = predict.label_rank(rows, self._classes().means, self.dof, labels, self.options)
            rank = rank.masked_fill(ignored, 0)
        else:
            rank = fused.Passes(rows, self._classes(), self.options).label_rank(backend, labels)
        return rank.view(features.shape[:-1])
