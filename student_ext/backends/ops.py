"""The fused backends as custom ops, for torch.compile and torch.export."""

import functools
from typing import Any

import torch
from torch import Tensor

from student_ext.backends import autograd, choice
from student_ext.backends.autograd import Call, plain
from student_ext.backends.interface import INTEGERS, Inputs, Spec


def run(backend: str, inputs: Inputs, spec: Spec) -> Tensor:
    arguments = op_arguments(backend, inputs, spec)
    return (forward if arguments[8] is None else scheduled_forward)(*arguments)[0]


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


def _spec(margin: Tensor | None, integers: list[int], reals: list[float]) -> Spec:
    spec = Spec._make([*integers, *reals])
    return spec if margin is None else spec._replace(margin=margin.item())


_NUMBERS = "Tensor? margin, str backend, SymInt[] integers, float[] reals) -> Tensor[]"
_FORWARD = (
    "(Tensor features, Tensor means, Tensor dof, Tensor? labels, Tensor? weights, "
    f"Tensor? class_weight, Tensor? uniforms, Tensor? prior, {_NUMBERS}"
)
_BACKWARD = f"(Tensor grad, Tensor?[] inputs, Tensor[] saved, bool[] needs, {_NUMBERS}"


def _forward(*arguments: Any) -> list[Tensor]:
    """The loss, followed by what the backward pass needs."""
    *inputs, margin, backend, integers, reals = arguments
    call = Call(backend, _spec(margin, integers, reals))
    return autograd.outputs(call, Inputs(*map(plain, inputs)))


def _backward(*arguments: Any) -> list[Tensor]:
    """The gradients that `needs` asks for, among those of the features, means and dof."""
    grad, inputs, saved, needs, margin, backend, integers, reals = arguments
    given = plain(grad), Inputs(*map(plain, inputs)), [*map(plain, saved)]
    spec = _spec(margin, integers, reals)
    gradients = choice.kernels(backend).backward(*given, spec, needs, None, None)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_forward(*arguments: Any) -> list[Tensor]:
    *inputs, _, backend, integers, reals = arguments
    return choice.kernels(backend).allocate(Inputs(*inputs), _spec(None, integers, reals))


def _fake_backward(_: Tensor, inputs: Any, __: Any, needs: list[bool], *___: Any) -> list[Tensor]:
    return [inputs[i].new_empty(inputs[i].shape) for i in range(3) if needs[i]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:7], inputs[8], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.call = inputs[9:]


def _define(prefix: str, *tags: torch.Tag) -> tuple[Any, Any]:
    define: Any = functools.partial(torch.library.custom_op, mutates_args=(), tags=tags)
    forward = define(f"student_ext::{prefix}forward", _forward, schema=_FORWARD)
    backward = define(f"student_ext::{prefix}backward", _backward, schema=_BACKWARD)

    def differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise autograd.refusal(ctx.call[0])
        if grads[0] is None:
            return (None,) * 12
        tensors, needs = list(ctx.saved_tensors), list(ctx.needs_input_grad[:3])
        found = iter(backward(grads[0], tensors[:7], tensors[8:], needs, tensors[7], *ctx.call))
        return *(next(found) if need else None for need in needs), *(None,) * 9

    forward.register_fake(_fake_forward)
    backward.register_fake(_fake_backward)
    forward.register_autograd(differentiate, setup_context=_save)
    return forward, backward


forward, backward = _define("")
# These read the margin on the host, which the replay of a CUDA graph would skip.
scheduled_forward, scheduled_backward = _define("scheduled_", torch.Tag.cudagraph_unsafe)
