"""The autograd function of every fused call that nothing traces, plain or sharded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from student_ext import torch_private
from student_ext.backends import choice
from student_ext.backends.interface import SAVED, Inputs, Shard, Spec, outlines, readable


class Call(NamedTuple):
    backend: str
    spec: Spec
    shard: Shard | None
    eager: Callable[[Inputs], Tensor] | None  # the same loss, for what kernels cannot do


def run(call: Call, inputs: Inputs) -> Tensor:
    inputs = Inputs(*readable(*inputs))
    return _Fused.apply((call, inputs), *inputs[:3])


def refusal(backend: str) -> RuntimeError:
    return RuntimeError(
        f"backend {backend!r} has first derivatives only. create_graph=True and batched gradients "
        'need backend="auto" or "eager", outside torch.compile and on a head that is not sharded'
    )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: tuple[Call, Inputs], *_: Tensor) -> Tensor:
        call, inputs = given
        loss, *saved = choice.kernels(call.backend).forward(inputs, call.spec, call.shard)
        ctx.save_for_backward(*inputs[:SAVED], *saved)
        ctx.state = call, inputs[SAVED:], outlines(inputs[:SAVED])
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (call, priors, before), tensors = ctx.state, ctx.saved_tensors
        # Autograd does not notice an assignment to `.data`, as by `head.half()`.
        if outlines(tensors[:SAVED]) != before:
            raise RuntimeError("an input changed its shape, dtype or device after the forward pass")
        if torch.is_grad_enabled() or torch_private.is_batched(grad):
            return None, *_by_eager(call, Inputs(*tensors[:SAVED], *priors), grad)
        grad, *tensors = readable(grad, *tensors)  # hooks on saved tensors may change their layout
        given = grad, Inputs(*tensors[:SAVED]), tensors[SAVED:], call.spec
        kernels = choice.kernels(call.backend)
        return None, *kernels.backward(*given, ctx.needs_input_grad[1:], call.shard)


def _by_eager(call: Call, inputs: Inputs, grad: Tensor) -> list[Tensor | None]:
    if call.eager is None:
        raise refusal(call.backend)
    with torch.enable_grad():
        # Views, so that an input that was computed from another is not differentiated twice.
        leaves = [tensor.view_as(tensor) for tensor in inputs[:3]]
        loss = call.eager(Inputs._make((*leaves, *inputs[3:])))
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(torch.autograd.grad(loss, wanted, grad, create_graph=torch.is_grad_enabled()))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]
