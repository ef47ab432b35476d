"""The fused backends as custom ops, for torch.compile and torch.export."""

import functools
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from student_ext import torch_private
from student_ext.backends import autograd, choice
from student_ext.backends.interface import INTEGERS, SAVED, Inputs, Spec, readable

_INPUTS = len(Inputs._fields)


def run(backend: str, spec: Spec, inputs: Inputs) -> Tensor:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    # A float argument is baked into a compiled graph. Once torch.compile has seen one of these
    # change, they travel in a CPU tensor instead, and a schedule costs no graph for each value.
    changing, scheduled = (spec.margin, spec.center_weight, spec.robustness), None
    if not all(map(has_static_value, changing)):
        one = torch.ones((), dtype=torch.float64, device="cpu")
        scheduled = torch.stack([one * number for number in changing])
        spec = spec._replace(margin=0.0, center_weight=0.0, robustness=0.0)
    op = forward if scheduled is None else scheduled_forward
    return op(*inputs, scheduled, backend, [*spec[:INTEGERS], _revision()], [*spec[INTEGERS:]])[0]


@torch_private.constant
def _revision() -> int:
    """Keys Inductor's cache on disk, which knows the sizes that an older `allocate` returned."""
    package = Path(__file__).parents[1]
    code = sorted([*package.rglob("*.py"), *package.glob("_native.*")])
    return zlib.crc32(b"".join(map(Path.read_bytes, code)))


def _spec(scheduled: Tensor | None, integers: list[int], reals: list[float]) -> Spec:
    spec = Spec._make([*integers[:INTEGERS], *reals])
    if scheduled is not None:
        margin, center_weight, robustness = scheduled.tolist()
        spec = spec._replace(margin=margin, center_weight=center_weight, robustness=robustness)
    return spec.for_kernels()


_NUMBERS = "Tensor? scheduled, str backend, SymInt[] integers, float[] reals) -> Tensor[]"
_FORWARD = (
    "(Tensor features, Tensor means, Tensor dof, Tensor? labels, Tensor? weights, "
    f"Tensor? class_weight, Tensor? uniforms, Tensor? prior, Tensor? tally, {_NUMBERS}"
)
_BACKWARD = f"(Tensor grad, Tensor?[] inputs, Tensor[] saved, bool[] needs, {_NUMBERS}"


def _forward(*arguments: Any) -> list[Tensor]:
    """The loss, followed by what the backward pass needs."""
    *inputs, scheduled, backend, integers, reals = arguments
    spec = _spec(scheduled, integers, reals)
    return choice.kernels(backend).forward(Inputs(*readable(*inputs)), spec, None)


def _backward(*arguments: Any) -> list[Tensor]:
    """The gradients that `needs` asks for, among those of the features, means and dof."""
    grad, inputs, saved, needs, scheduled, backend, integers, reals = arguments
    given = readable(grad)[0], Inputs(*readable(*inputs)), [*readable(*saved)]
    spec = _spec(scheduled, integers, reals)
    gradients = choice.kernels(backend).backward(*given, spec, tuple(needs), None)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_forward(*arguments: Any) -> list[Tensor]:
    *inputs, _, backend, integers, reals = arguments
    return choice.kernels(backend).allocate(Inputs(*inputs), _spec(None, integers, reals))


def _fake_backward(_: Tensor, inputs: Any, __: Any, needs: list[bool], *___: Any) -> list[Tensor]:
    return [inputs[i].new_empty(inputs[i].shape) for i in range(3) if needs[i]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(inputs[_INPUTS], *inputs[:SAVED], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.call = inputs[_INPUTS + 1 :]


def _define(prefix: str, *tags: torch.Tag) -> tuple[Any, Any]:
    define: Any = functools.partial(torch.library.custom_op, mutates_args=(), tags=tags)
    forward = define(f"student_ext::{prefix}forward", _forward, schema=_FORWARD)
    backward = define(f"student_ext::{prefix}backward", _backward, schema=_BACKWARD)

    def differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise autograd.refusal(ctx.call[0])
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if grads[0] is not None:
            (scheduled, *tensors), needs = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
            given = grads[0], tensors[:SAVED], tensors[SAVED:], needs, scheduled
            found = iter(backward(*given, *ctx.call))
            gradients[:3] = (next(found) if need else None for need in needs)
        return tuple(gradients)

    forward.register_fake(_fake_forward)
    backward.register_fake(_fake_backward)
    forward.register_autograd(differentiate, setup_context=_save)
    return forward, backward


forward, backward = _define("")
# These read the scheduled numbers on the host, which the replay of a CUDA graph would skip.
scheduled_forward, scheduled_backward = _define("scheduled_", torch.Tag.cudagraph_unsafe)
