"""The fused backends as custom ops, with their autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from student_ext import backends
from student_ext.backends import direct
from student_ext.backends.interface import INTEGERS, Inputs, Spec


def run(backend: str, inputs: Inputs, spec: Spec) -> Tensor:
    if direct.is_traced():
        return forward(*op_arguments(backend, inputs, spec))[0]
    return direct.runner(backend, inputs, spec)(*inputs)


def op_arguments(backend: str, inputs: Inputs, spec: Spec) -> tuple[Any, ...]:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    # A float argument is baked into a compiled graph. Once torch.compile has seen the margin
    # change, it travels in a CPU tensor instead, and a schedule costs no graph for each value.
    margin = None
    if not has_static_value(spec.margin):
        margin = torch.ones((), dtype=torch.float64, device="cpu") * spec.margin
        spec = spec._replace(margin=0.0)
    numbers = list(spec)
    return (*inputs, margin, backend, numbers[:INTEGERS], numbers[INTEGERS:])


def _spec(integers: Sequence[int], reals: Sequence[float], margin: Tensor | None = None) -> Spec:
    spec = Spec._make([*integers, *reals])
    return spec if margin is None else spec._replace(margin=margin.item())


@torch.library.custom_op("student_ext::forward", mutates_args=())
def forward(
    features: Tensor,
    means: Tensor,
    dof: Tensor,
    labels: Tensor | None,
    weights: Tensor | None,
    class_weight: Tensor | None,
    uniforms: Tensor | None,
    margin: Tensor | None,
    backend: str,
    integers: list[int],
    reals: list[float],
) -> list[Tensor]:
    """The loss, followed by what the backward pass needs."""
    inputs = _contiguous((features, means, dof, labels, weights, class_weight, uniforms))
    return direct.outputs(backend, inputs, _spec(integers, reals, margin))


@torch.library.custom_op("student_ext::backward", mutates_args=())
def backward(
    grad: Tensor,
    inputs: list[Tensor | None],
    saved: list[Tensor],
    needs: list[bool],
    margin: Tensor | None,
    backend: str,
    integers: list[int],
    reals: list[float],
) -> list[Tensor]:
    """The gradients that `needs` asks for, among those of the features, means and dof."""
    gradients = backends.kernels(backend).backward(
        grad.contiguous(),
        _contiguous(inputs),
        [tensor.contiguous() for tensor in saved],
        _spec(integers, reals, margin),
        (needs[0], needs[1], needs[2]),
        None,
    )
    return [gradient for gradient in gradients if gradient is not None]


def _contiguous(tensors: Sequence[Tensor | None]) -> Inputs:
    return Inputs._make(None if tensor is None else tensor.contiguous() for tensor in tensors)


@forward.register_fake
def _fake_forward(*arguments: Any) -> list[Tensor]:
    *inputs, _, backend, integers, reals = arguments
    return backends.kernels(backend).allocate(Inputs(*inputs), _spec(integers, reals))


@backward.register_fake
def _fake_backward(
    grad: Tensor, inputs: list[Tensor], saved: list[Tensor], needs: list[bool], *_: Any
) -> list[Tensor]:
    return [inputs[i].new_empty(inputs[i].shape) for i in range(3) if needs[i]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:8], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.call = inputs[8:]


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    direct.refuse_second_derivative(ctx.call[0])
    if grads[0] is None:
        return (None,) * 11
    tensors, needs = list(ctx.saved_tensors), list(ctx.needs_input_grad[:3])
    gradients = iter(backward(grads[0], tensors[:7], tensors[8:], needs, tensors[7], *ctx.call))
    return *(next(gradients) if need else None for need in needs), *(None,) * 8


forward.register_autograd(_differentiate, setup_context=_save)
