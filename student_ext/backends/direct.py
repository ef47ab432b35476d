"""Autograd for calls that nothing traces. A custom op's dispatch costs more than a small head."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from student_ext import backends, bases
from student_ext.backends.interface import JNPL, Inputs, Spec


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def runner(backend: str, inputs: Inputs, spec: Spec) -> Callable[..., Tensor]:
    """The cheapest function from the fields of `Inputs`, shaped like these, to the loss."""
    if not spec.keep:
        return lambda *tensors: outputs(backend, Inputs._make(tensors), spec)[0]
    kernels: Any = backends.kernels(backend)
    needs = inputs.features.requires_grad, inputs.means.requires_grad, inputs.dof.requires_grad
    if backend == "native" and (step := kernels.stepper(inputs, spec, needs)):
        return functools.partial(_apply(_OneStep), (step, spec))
    return functools.partial(_apply(_TwoPasses), (backend, spec))


def repeater(backend: str, inputs: Inputs, spec: Spec) -> Callable[..., Tensor]:
    """The same, but it adds the last field itself: JNPL's uniforms."""
    run = runner(backend, inputs, spec)
    if spec.term == JNPL:
        return lambda *given: run(*given, bases.JNPL.uniforms(given[0]))
    return lambda *given: run(*given, None)


def _apply(function: Any) -> Callable[..., Tensor]:
    # Function.apply wraps this in Python that only serves torch.func, which never comes this way.
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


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
    def forward(ctx: Any, call: tuple[str, Spec], *inputs: Any) -> Tensor:
        loss, *saved = outputs(call[0], Inputs._make(inputs), call[1])
        ctx.save_for_backward(*inputs, *saved)
        ctx.call = call
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, spec = ctx.call
        refuse_second_derivative(backend)
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[1:4]
        inputs, saved = Inputs._make(tensors[:7]), list(tensors[7:])
        kernels = backends.kernels(backend)
        gradients = kernels.backward(grad.contiguous(), inputs, saved, spec, needs, None)
        return None, *gradients, None, None, None, None


class _OneStep(torch.autograd.Function):
    """Computes the gradients with the loss, and only scales them later."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, Spec], *inputs: Any) -> Tensor:
        loss, ctx.gradients = call[0](inputs)
        ctx.save_for_backward(*inputs)
        ctx.spec = call[1]
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("native")
        inputs = ctx.saved_tensors
        # They are handed over, so that autograd need not copy them. A second call starts afresh.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            kernels: Any = backends.kernels("native")
            again = Inputs._make(None if t is None else t.contiguous() for t in inputs)
            _, gradients = kernels.stepper(again, ctx.spec, ctx.needs_input_grad[1:4])(again)
        if grad.item() != 1:
            torch._foreach_mul_([gradient for gradient in gradients if gradient is not None], grad)
        return None, *gradients, None, None, None, None
