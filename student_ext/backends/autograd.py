"""The autograd function of every fused call that nothing traces, plain or sharded."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from student_ext import torch_private
from student_ext.backends import choice
from student_ext.backends.counting import Counting
from student_ext.backends.interface import Gradients, Inputs, Shard, Spec


class Call(NamedTuple):
    backend: str
    spec: Spec
    shard: Shard | None = None
    counting: Counting | None = None
    eager: Callable[[Inputs], Tensor] | None = None  # the same loss, for what kernels cannot do


def run(call: Call, inputs: Inputs) -> Tensor:
    if call.spec.keep:
        return _apply(call, inputs, *inputs[:3])
    return outputs(call, inputs)[0]


def outputs(call: Call, inputs: Inputs) -> list[Tensor]:
    kernels = choice.kernels(call.backend)
    tensors = kernels.allocate(inputs, call.spec)
    kernels.forward(inputs, tensors, call.spec, call.shard)
    return tensors


def refusal(backend: str) -> RuntimeError:
    return RuntimeError(
        f"backend {backend!r} has first derivatives only. create_graph=True and batched gradients "
        'need backend="auto" or "eager", outside torch.compile and on a head that is not sharded'
    )


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, inputs: Inputs, *differentiable: Tensor) -> Tensor:
        kernels: Any = choice.kernels(call.backend)
        ctx.call, ctx.prior, ctx.layout = call, inputs.prior, _layout(inputs[:7])
        # A small head on the CPU gets its gradients at once, as a second call would be felt.
        if call.backend == "native" and not call.shard and kernels.is_small(inputs, call.spec):
            loss, *ctx.early = kernels.step(inputs, call.spec)
            ctx.save_for_backward(*inputs[:7])
        else:
            (loss, *saved), ctx.early = outputs(call, inputs), None
            ctx.save_for_backward(*inputs[:7], *saved)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (backend, spec, shard, counting, eager), tensors = ctx.call, ctx.saved_tensors
        if _layout(tensors[:7]) != ctx.layout:
            raise RuntimeError("an input changed its shape, dtype or device after the forward pass")
        needs = ctx.needs_input_grad[2:]
        if torch.is_grad_enabled() or torch_private.is_batched(grad):
            if eager is None:
                raise refusal(backend)
            return (
                None,
                None,
                *_by_eager(eager, Inputs._make((*tensors[:7], ctx.prior)), grad, needs),
            )

        kernels: Any = choice.kernels(backend)
        tally = counting and counting.take()
        if ctx.early is None:
            inputs, saved = Inputs(*map(plain, tensors[:7])), [*map(plain, tensors[7:])]
            return (
                None,
                None,
                *kernels.backward(plain(grad), inputs, saved, spec, needs, shard, tally),
            )
        if torch_private.graph_is_retained():
            gradients = [gradient.clone() for gradient in ctx.early]
        else:
            gradients, ctx.early = ctx.early, None  # handed over, so that autograd need not copy
        kernels.finish_step(grad, *gradients, tensors[3], tally, spec.ignore_index)
        return None, None, *gradients


_apply = torch_private.bare_apply(_Fused)


def plain(tensor: Any) -> Any:
    """A tensor whose memory holds its values in order; or None."""
    return None if tensor is None else tensor.contiguous().resolve_neg()


def _layout(tensors: Sequence[Tensor | None]) -> list[object]:
    """What assigning to `.data`, as `head.half()` does, can change without autograd noticing."""
    return [(t.shape, t.dtype, t.device) for t in tensors if t is not None]


def _by_eager(
    eager: Callable[[Inputs], Tensor], inputs: Inputs, grad: Tensor, needs: Sequence[bool]
) -> Gradients:
    with torch.enable_grad():
        # Views, so that an input that was computed from another is not differentiated twice.
        leaves = [tensor.view_as(tensor) for tensor in inputs[:3] if tensor is not None]
        loss = eager(Inputs._make((*leaves, *inputs[3:])))
    wanted = [leaf for leaf, need in zip(leaves, needs, strict=True) if need]
    found = iter(torch.autograd.grad(loss, wanted, grad, create_graph=torch.is_grad_enabled()))
    features, means, dof = (next(found) if need else None for need in needs)
    return features, means, dof
