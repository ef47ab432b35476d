"""Autograd for calls that nothing traces. A custom op's dispatch costs more than a small head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from student_ext import backends
from student_ext.backends.interface import Inputs, Spec

Runner = Callable[[str, Inputs, Spec], Tensor]


def runner(backend: str, inputs: Inputs, spec: Spec) -> Runner:
    """The cheapest way to the loss, for this call and any with the same shapes and dtypes."""
    if not spec.keep:
        return lambda *call: outputs(*call)[0]
    kernels: Any = backends.kernels(backend)
    one_step = backend == "native" and kernels.takes_one_step(inputs, spec)
    # Function.apply wraps this in Python that only serves torch.func, which never comes this way.
    apply = super(torch.autograd.Function, _OneStep if one_step else _TwoPasses).apply  # type: ignore[misc]
    return lambda backend, inputs, spec: apply(*inputs[:3], (backend, inputs, spec))


def outputs(backend: str, inputs: Inputs, spec: Spec) -> list[Tensor]:
    kernels = backends.kernels(backend)
    tensors = kernels.allocate(inputs, spec)
    kernels.forward(inputs, tensors, spec, None)
    return tensors


def refuse_second_derivative(backend: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"backend {backend!r} has first derivatives only; create_graph=True needs "
            'backend="eager"'
        )


class _TwoPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        backend, inputs, spec = arguments[3]
        loss, *saved = outputs(backend, inputs, spec)
        ctx.save_for_backward(*inputs, *saved)
        ctx.call = backend, spec
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, spec = ctx.call
        refuse_second_derivative(backend)
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[:3]
        inputs, saved = Inputs._make(tensors[:7]), list(tensors[7:])
        kernels = backends.kernels(backend)
        return *kernels.backward(grad.contiguous(), inputs, saved, spec, needs, None), None


class _OneStep(torch.autograd.Function):
    """Computes the gradients with the loss, and only scales them later."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        backend, inputs, spec = arguments[3]
        kernels: Any = backends.kernels(backend)
        loss, ctx.gradients = kernels.step(inputs, spec, ctx.needs_input_grad)
        ctx.save_for_backward(*inputs)
        ctx.call = backend, kernels, spec
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, kernels, spec = ctx.call
        refuse_second_derivative(backend)
        inputs = ctx.saved_tensors
        # They are handed over, so that autograd need not copy them. A second call starts afresh.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            _, gradients = kernels.step(Inputs._make(inputs), spec, ctx.needs_input_grad)
        if grad.item() != 1:
            torch._foreach_mul_([gradient for gradient in gradients if gradient is not None], grad)
        return *gradients, None
