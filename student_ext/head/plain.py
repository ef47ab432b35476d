"""The Student loss as a module, which replaces a linear layer and its cross-entropy."""

from typing import Any

import torch
from torch import Tensor

from student_ext import backends, torch_private
from student_ext.backends import direct
from student_ext.backends.counting import Counting
from student_ext.backends.passes import Passes
from student_ext.head.base import Head
from student_ext.loss import bases, checks, logits, precision, sampling
from student_ext.loss.options import WORKSPACE, Options
from student_ext.loss.regularizers import Regularizer
from student_ext.loss.targets import MixedTarget, Target


class StudentLoss(Head):
    """Class means with Student-t densities around them, and the loss that trains them.

    It replaces Linear(dim, num_classes) and cross-entropy. docs/reference.md has every argument.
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
        options = self.options
        if options.sparse and torch.compiler.is_dynamo_compiling():  # a graph's tensors are dense
            return torch.compiler.disable(StudentLoss.forward)(self, features, target)
        classes = self._classes(True, check=False)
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
        if options.sparse and torch_private.ddp_manages(self.means):
            raise RuntimeError(
                "DistributedDataParallel cannot average this head's sparse gradients. Use "
                "ShardedStudentLoss, or sparse=False"
            )
        if self.training:
            drawn = sampling.sample(passes.classes, target, options, self.seed)
            chosen, passes.classes, among, passes.options = drawn
        passes.classes = sampling.gather(passes.classes, chosen, options.sparse)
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
