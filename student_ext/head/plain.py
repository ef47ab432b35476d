"""The Student loss as a module, which replaces a linear layer and its cross-entropy."""

import torch
from torch import Tensor, nn

from student_ext import backends
from student_ext.head import call, linear
from student_ext.head.base import Head
from student_ext.head.sparse_ddp import under_ddp
from student_ext.loss import bases, checks, logits, precision
from student_ext.loss.options import Options
from student_ext.loss.regularizers import Regularizer
from student_ext.loss.targets import MixedTarget, Target


class StudentLoss(Head):
    """Class means with Student-t densities around them, and the loss that trains them.

    It replaces Linear(dim, num_classes) and cross-entropy. docs/reference.md has every argument.
    """

    def __init__(
        self,
        num_classes: int,
        dim: int,
        base: bases.BaseLike = "ce",
        margin: float | None = None,
        center_weight: float | None = None,
        form: str = "tempered",
        weight: Tensor | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        reduction: str = "mean",
        backend: str = "auto",
        *,
        robustness: float | None = None,
        counts: Tensor | None = None,
        negatives: int | None = None,
        sparse: bool = False,
        use_prior: bool = False,
        workspace: int | None = None,
        regularizer: Regularizer | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = Options(
            *(base, margin, center_weight, form, label_smoothing, ignore_index, reduction),
            *(backend, workspace, regularizer, negatives, sparse, use_prior, robustness),
        )
        checks.check_integer("num_classes", num_classes, 2)
        given = options, weight, counts, device, dtype
        super().__init__(num_classes, range(num_classes), dim, *given)

    def forward(self, features: Tensor, target: Tensor | MixedTarget) -> Tensor:
        """The loss of `features` [..., D] for labels [...], weights [..., K] or a MixedTarget."""
        options = self.options
        if options.sparse and torch.compiler.is_dynamo_compiling():  # a graph's tensors are dense
            return torch.compiler.disable(StudentLoss.forward)(self, features, target)
        classes = self._unchecked_classes(True)
        if options.negatives is None and not options.sparse:
            return call.loss(features, classes, target, options)
        passes = call.checked(features, classes, target, options)
        sparse = options.sparse and not under_ddp(self)
        loss = passes.sampled_loss(Target.of(target), self.training, sparse, self._rivals)
        return loss.view(features.shape[:-1]) if options.reduction == "none" else loss

    def backend_for(self, features: Tensor) -> str:
        """The backend that `forward` would run on these features."""
        return backends.choose(self.options, checks.checked_rows(features, self.means))

    def logits(self, features: Tensor) -> Tensor:
        """[..., K], without margin or temperature."""
        checks.checked_rows(features, self.means)
        return logits.logits(features, self._classes(self.use_prior), self.options)

    def probabilities(self, features: Tensor) -> Tensor:
        """softmax(logits / temperature), [..., K]."""
        return (self.logits(features) / self.temperature).softmax(-1)

    @torch.no_grad()
    def to_linear(self, features: Tensor | None = None, labels: Tensor | None = None) -> nn.Linear:
        """A plain linear layer that gives this head's answers, with its prior if it uses one.

        Given `features` [..., D], the layer is scaled to the head's probabilities on them. Given
        held-out `labels` [...] as well, it is calibrated on those. Without features, their length
        is guessed, which affects the layer's confidence and how much the prior counts.
        """
        classes = self._classes(self.use_prior)
        if features is None:
            if labels is not None:
                raise ValueError("labels were given without their features")
            return linear.guessed(classes, self.options, self.temperature).module(self.means.dtype)
        if labels is None:
            rows = checks.checked_rows(features, classes.means)
        else:
            rows, labels, _ = self._labelled(features, labels)
        with precision.no_autocast(rows):
            layer = linear.fitted(classes, self.options, self.temperature, rows, labels)
        return layer.module(self.means.dtype)
