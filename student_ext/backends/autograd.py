"""The autograd function of every fused call that nothing traces, plain or sharded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from student_ext import torch_private
from student_ext.backends import choice
from student_ext.backends.counting import Counting
from student_ext.backends.interface import Inputs, Shard, Spec, outlines


class Call(NamedTuple):
    backend: str
    spec: Spec
    shard: Shard | None = None
    eager: Callable[[Inputs], Tensor] | None = None  # the same loss, for what kernels cannot do


def run(call: Call, inputs: Inputs, counting: Counting | None = None) -> Tensor:
    if call.spec.keep:
        return _apply((call, inputs, counting), *inputs[:3])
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
    def forward(ctx: Any, given: tuple[Call, Inputs, Counting | None], *_: Tensor) -> Tensor:
        call, inputs, counting = given
        kernels: Any = choice.kernels(call.backend)
        early, known = [], []  # type: ignore[var-annotated]
        if call.backend == "triton":  # one look at the tensors, and one plan, serve both passes
            layout = outlines(inputs)
            loss, state, *known = kernels.step(inputs, layout, call.spec, call.shard)
            saved = [state]
        # A small head on the CPU gets its gradients at once, as a second call would be felt.
        elif not call.shard and kernels.is_small(inputs, call.spec):
            (loss, *early), saved, layout = kernels.step(inputs, call.spec), [], ()
        else:
            (loss, *saved), layout = outputs(call, inputs), outlines(inputs)
        ctx.save_for_backward(*inputs[:7], *saved)
        ctx.state = call, kernels, counting, inputs.prior, early, layout[:7], known
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, kernels, counting, prior, early, layout, known = ctx.state
        tensors = ctx.saved_tensors
        # Autograd does not notice an assignment to `.data`, as by `head.half()`.
        inputs = tensors[:7]
        changed = layout and outlines(inputs) != layout
        if changed and outlines(inputs := tuple(map(plain, inputs))) != layout:
            raise RuntimeError("an input changed its shape, dtype or device after the forward pass")
        if torch.is_grad_enabled() or torch_private.is_batched(grad):
            return None, *_by_eager(call, Inputs._make((*tensors[:7], prior)), grad)
        tally = counting and counting.take()
        if layout:
            given = plain(grad), Inputs(*inputs), [*map(plain, tensors[7:])]
            needs = ctx.needs_input_grad[1:]
            return None, *kernels.backward(*given, call.spec, needs, call.shard, tally, *known)
        # They are handed over where they can be, so that autograd need not copy them.
        if torch_private.graph_is_retained():
            gradients = [gradient.clone() for gradient in early]
        else:
            gradients, early[:] = early[:], []
        kernels.finish_step(grad, *gradients, *tensors[3:5], tally, call.spec.ignore_index)
        return None, *gradients


_apply = torch_private.bare_apply(_Fused)


def plain(tensor: Any) -> Any:
    """A tensor whose memory holds its values in order; or None."""
    return None if tensor is None else tensor.contiguous().resolve_neg()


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
