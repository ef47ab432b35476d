"""The loss and the predictions of the joined batch, with each rank sweeping its own classes."""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from student_ext import backends, predict
from student_ext.backends import fused
from student_ext.backends.interface import Inputs, Spec
from student_ext.distributed.ranks import Ranks
from student_ext.options import Options
from student_ext.targets import Target


class Passes(fused.Passes):
    """`features` [B, D] are those of all ranks; `classes` are this rank's, but for the weights."""

    def __init__(
        self, ranks: Ranks, features: Tensor, classes: fused.Classes, options: Options, half: bool
    ) -> None:
        super().__init__(features, classes, options)
        self.ranks, self.half = ranks, half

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

    def describe(self, target: Target, options: Options) -> tuple[Inputs, Spec]:
        held, weight = self.ranks.classes, self.classes.weight
        own = self.classes._replace(
            weight=None if weight is None else weight[held.start : held.stop]
        )
        inputs, spec = fused.describe(self.features, own, target, options, self.ranks.total)
        if inputs.uniforms is not None:
            dist.broadcast(inputs.uniforms, group=self.ranks.group, group_src=0)
        return inputs, spec._replace(half=int(self.half and inputs.dof.dtype == torch.float32))

    def run(self, backend: str, inputs: Inputs, spec: Spec) -> Tensor:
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
