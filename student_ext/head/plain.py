"""The Student loss as a module, which replaces a linear layer and its cross-entropy."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from student_ext import backends, torch_private
from student_ext.backends import direct
from student_ext.backends.counting import Counting
from student_ext.backends.passes import Passes
from student_ext.head.base import Head
from student_ext.loss import bases, checks, logits, precision
from student_ext.loss.options import WORKSPACE, Options
from student_ext.loss.regularizers import Regularizer
from student_ext.loss.targets import MixedTarget, Target


class StudentLoss(Head):
    """Class means with Student-t densities around them, and the loss that trains them.

    Args:
        num_classes: K, at least 2.
        dim: D, the width of the features.
        base: a name in `bases.NAMES`, for weights that suit K and the form; a `bases` object; or
            a function from log-probabilities [B, K] to losses [B, K], which runs eagerly.
        margin: how much the distance to the labelled class is stretched, in the loss only.
        center_weight: the weight of that distance as a term of its own.
        form: "tempered"; "bounded", as in the authors' code; or "paper", as they print it.
        weight, label_smoothing, ignore_index, reduction: as in `F.cross_entropy`.
        backend: "eager", "triton", "native", or "auto" for the fastest one present.
        negatives: how many classes a training step scores, the batch's own among them.
        sparse: whether the gradients of the parameters are sparse, as in `nn.Embedding`.
        use_prior: whether predictions favour the classes that were common in training.
        workspace: the bytes that a fused backend may spend on [B, classes] tiles.
        regularizer: `regularizers.Confidence()` or `regularizers.WarmupConfidence()`.
    """

    _fsdp_groups = _last_groups = ""  # the names of the process groups that count together

    def __init__(
        self,
        num_classes: int,
        dim: int,
        base: bases.BaseLike = "ce",
        margin: float = 0.1,
        center_weight: float = 0.05,
        form: str = "tempered",
        weight: Tensor | None = None,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        reduction: str = "mean",
        backend: str = "auto",
        *,
        negatives: int | None = None,
        sparse: bool = False,
        use_prior: bool = False,
        workspace: int = WORKSPACE,
        regularizer: Regularizer | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = Options(
            *(base, margin, center_weight, form, label_smoothing, ignore_index, reduction),
            *(backend, workspace, regularizer, negatives, sparse, use_prior),
        )
        checks.check_integer("num_classes", num_classes, 2)
        super().__init__(num_classes, range(num_classes), dim, options, weight, device, dtype)

    def forward(self, features: Tensor, target: Tensor | MixedTarget) -> Tensor:
        """The loss of `features` [..., D] for labels [...], weights [..., K] or a MixedTarget."""
        options, classes = self.options, self._classes(True, check=False)
        tally = classes.prior if self.training else None
        counting = None if tally is None else Counting(tally, self._groups())
        if (loss := direct.loss(features, classes, target, options, counting)) is not None:
            return loss
        classes.check(classes.total)
        rows = checks.checked_rows(features, classes.means)
        parsed = Target.parse(target, features, classes.total)
        passes = Passes(rows, classes, options, precision.wants_half(features))
        if options.negatives is None and not options.sparse:
            loss = passes.loss(parsed, counting)
        else:
            loss = self._sampled_loss(passes, parsed, counting)
        return loss.view(features.shape[:-1]) if options.reduction == "none" else loss

    def _sampled_loss(self, passes: Passes, target: Target, counting: Counting | None) -> Tensor:
        options, chosen, among = passes.options, None, target
        if (
            options.sparse
            and not torch_private.is_traced()
            and torch_private.ddp_manages(self.means)
        ):
            raise RuntimeError(
                "DistributedDataParallel cannot average this head's sparse gradients. Use "
                "ShardedStudentLoss, or sparse=False"
            )
        if sample := self._sample(passes.classes, target):
            chosen, passes.classes, among = sample
            passes.options = dataclasses.replace(options, ignore_index=-1)
        rows_of = torch.compiler.disable(self._rows_of) if options.sparse else self._rows_of
        passes.classes = rows_of(passes.classes, chosen)
        loss = passes.loss(among)
        return counting.after(loss, target, options.ignore_index) if counting else loss

    def _groups(self) -> str:
        group = self._fsdp_groups or torch_private.ddp_group()
        if torch.compiler.is_dynamo_compiling():
            return group
        # Activation checkpointing repeats a forward pass after DDP's own has ended.
        if group != self._last_groups and not torch_private.in_backward():
            self._last_groups = group
        return self._last_groups

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "means" and (mesh := getattr(value, "device_mesh", None)) is not None:
            self._fsdp_groups = " ".join(group.group_name for group in mesh.get_all_groups())
        super().__setattr__(name, value)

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
