"""The autograd function of every fused call that nothing traces, plain or sharded."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from student_ext import torch_private
from student_ext.backends import choice
from student_ext.backends.interface import SAVED, Inputs, Shard, Spec, outline, readable


class Call(NamedTuple):
    backend: str
    spec: Spec
    shard: Shard | None
    eager: Callable[[Inputs], Tensor] | None  # the same loss, for what kernels cannot do


def run(call: Call, inputs: Inputs) -> Tensor:
    tensors = readable(*inputs)
    return _Fused.apply(call, tensors, *tensors[:3])


def refusal(backend: str) -> RuntimeError:
    return RuntimeError(
        f"backend {backend!r} has first derivatives only. create_graph=True and batched gradients "
        'need backend="auto" or "eager", outside torch.compile and on a head that is not sharded'
    )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, inputs: Sequence[Any], *leaves: Tensor) -> Tensor:
        backend, spec, shard, _ = ctx.call = call
        loss, *saved = choice.kernels(backend).forward(Inputs(*inputs), spec, shard)
        ctx.save_for_backward(*inputs[:SAVED], *saved)
        ctx.priors, ctx.outlines = inputs[SAVED:], [*map(outline, leaves)]
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (backend, spec, shard, eager), tensors = ctx.call, ctx.saved_tensors
        # Autograd does not notice an assignment to `.data`, as by `head.half()`.
        if [*map(outline, tensors[:3])] != ctx.outlines:
            raise RuntimeError("an input changed its shape, dtype or device after the forward pass")
        if torch.is_grad_enabled() or torch_private.is_batched(grad):
            if eager is None:
                raise refusal(backend)
            return None, None, *_by_eager(eager, Inputs(*tensors[:SAVED], *ctx.priors), grad)
        *tensors, grad = readable(*tensors, grad)  # hooks on saved tensors may change their layout
        given = grad, Inputs(*tensors[:SAVED]), tensors[SAVED:], spec, ctx.needs_input_grad[2:]
        return None, None, *choice.kernels(backend).backward(*given, shard)


def _by_eager(eager: Callable[..., Tensor], inputs: Inputs, grad: Tensor) -> list[Tensor | None]:
    with torch.enable_grad():
        # Views, so that an input that was computed from another is not differentiated twice.
        leaves = [tensor.view_as(tensor) for tensor in inputs[:3]]
        loss = eager(Inputs._make((*leaves, *inputs[3:])))
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(torch.autograd.grad(loss, wanted, grad, create_graph=torch.is_grad_enabled()))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]
