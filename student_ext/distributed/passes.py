"""The loss and the predictions of the joined batch, with each rank sweeping its own classes."""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from student_ext import backends, bases, predict
from student_ext.backends import fused, interface
from student_ext.backends.interface import Inputs, Spec
from student_ext.distributed.ranks import Ranks
from student_ext.options import Options
from student_ext.regularizers import Confidence
from student_ext.targets import Target


class Passes:
    """`features` [B, D] are those of all ranks; `classes` are this rank's, but for the weights."""

    def __init__(
        self, ranks: Ranks, features: Tensor, classes: fused.Classes, options: Options
    ) -> None:
        self.ranks, self.features, self.classes, self.options = ranks, features, classes, options

    def loss(self, backend: str, target: Target, half: bool) -> Tensor:
        options, regularizer = self.options, self.options.regularizer
        inputs, spec = self._describe(target, options, half)
        if inputs.uniforms is not None:
            dist.broadcast(inputs.uniforms, group=self.ranks.group, group_src=0)
        if regularizer is None:
            return self._run(backend, inputs, spec)
        losses = self._run(backend, inputs, spec._replace(reduction=0))
        if isinstance(regularizer, Confidence):
            labels = target.strongest(options.ignore_index)
            inputs, spec = fused.margin_free(inputs, spec, labels, interface.CONFIDENCE)
            extra = self._run(backend, inputs, spec._replace(a=float(regularizer.threshold)))
        else:
            p, top = self.topk(2, 1.0)
            alpha = (regularizer.threshold - p[:, 1] / p[:, 0]).clamp(min=0)
            inputs, spec = fused.margin_free(inputs, spec, top[:, 1], bases.FUSED.index(bases.CE))
            extra = alpha * self._run(backend, inputs, spec._replace(ignore_index=-1))
        return target.reduce(losses + regularizer.weight * extra, self.classes.weight, options)

    def label_rank(self, backend: str, labels: Tensor, half: bool) -> Tensor:
        options = self.options
        plain = Options(
            form=options.form, ignore_index=options.ignore_index, workspace=options.workspace
        )
        inputs, spec = self._describe(Target(labels, None), plain, half)
        return self._run(backend, *fused.margin_free(inputs, spec, labels, interface.RANK)).long()

    @torch.no_grad()
    def topk(self, k: int, temperature: Tensor | float) -> tuple[Tensor, Tensor]:
        means, dof = self.classes.means, self.classes.n(self.options)
        z, top, log_sum = predict.top_logits(
            self.features, means, dof, k, self.options, temperature
        )
        padding = 0, k - z.shape[1]
        z = torch.cat([log_sum[:, None], F.pad(z, padding, value=-math.inf)], 1)
        z, top = self.ranks.gather(z), self.ranks.gather(F.pad(top + self.ranks.offset, padding))
        log_sum = z[:, :, :1].logsumexp(0)
        z, order = z[:, :, 1:].transpose(0, 1).flatten(1).topk(k, dim=1)
        return (z - log_sum).exp(), top.transpose(0, 1).flatten(1).gather(1, order)

    def _describe(self, target: Target, options: Options, half: bool) -> tuple[Inputs, Spec]:
        held, weight = self.ranks.classes, self.classes.weight
        own = self.classes._replace(
            weight=None if weight is None else weight[held.start : held.stop]
        )
        inputs, spec = fused.describe(self.features, own, target, options, self.ranks.total)
        return inputs, spec._replace(half=int(half and inputs.dof.dtype == torch.float32))

    def _run(self, backend: str, inputs: Inputs, spec: Spec) -> Tensor:
        return _Sharded.apply(backend, spec, self.ranks, *inputs)


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, spec: Spec, ranks: Ranks, *tensors: Any) -> Tensor:
        kernels, inputs = backends.kernels(backend), Inputs(*tensors)
        if not ranks.classes:
            # The kernels need a class. `ranks.gather` drops this rank's sums, so any will do.
            one = inputs.dof.new_ones(1)
            inputs = inputs._replace(
                means=inputs.means.new_ones(1, inputs.means.shape[1]),
                dof=one,
                class_weight=None if inputs.class_weight is None else one,
            )
        loss, *saved = outputs = kernels.allocate(inputs, spec)
        kernels.forward(inputs, outputs, spec, ranks)
        ctx.save_for_backward(*tensors, *saved)
        ctx.call = backend, spec, ranks
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("ShardedStudentLoss has first derivatives only: no create_graph")
        backend, spec, ranks = ctx.call
        tensors = ctx.saved_tensors
        inputs, saved = Inputs(*tensors[:7]), list(tensors[7:])
        if ranks.classes:
            needs, backward = ctx.needs_input_grad[3:6], backends.kernels(backend).backward
            gradients = [*backward(grad.contiguous(), inputs, saved, spec, needs, ranks)]
        else:
            gradients = [torch.zeros_like(tensor) for tensor in tensors[:3]]
        return None, None, None, *gradients, None, None, None, None
