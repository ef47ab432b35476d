"""A call that looks like an earlier one skips the checks, which cost more than a small head."""

from typing import Any

import torch
from torch import Tensor

from student_ext import bases
from student_ext.backends import direct, interface, ops
from student_ext.backends.interface import Inputs, Spec
from student_ext.options import Options
from student_ext.targets import MixedTarget

_MOST = 512

# Each entry holds its Options, so that no other object can come to have the id in its key.
_seen: dict[object, tuple[direct.Runner, str, Spec, Options]] = {}


def as_given(
    features: Tensor, means: Tensor, dof: Tensor, weight: Tensor | None, target: Any
) -> tuple[Any, ...]:
    """The caller's arguments, unchecked, in the order of `Inputs` up to the uniforms."""
    if type(target) is MixedTarget:
        return features, means, dof, target.labels, target.weights, weight
    if isinstance(target, Tensor) and target.is_floating_point():
        return features, means, dof, None, target, weight
    return features, means, dof, target, None, weight


def key(given: tuple[Any, ...], raw: bool, options: Options) -> object:
    """Everything that the checks, the choice of backend and the Spec depend on."""
    if ops.is_traced() or torch._C._are_functorch_transforms_active():
        return None
    autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    found: list[object] = [id(options), raw, torch.is_grad_enabled(), autocast]
    for t in given:
        if t is None:
            found.append(None)
        elif isinstance(t, Tensor):
            found.append((t.shape, t.dtype, t.device, t.is_contiguous(), t.requires_grad))
        else:
            return None
    return tuple(found)


def run(call: object, given: tuple[Any, ...]) -> Tensor | None:
    """The loss, if such a call has been seen."""
    entry = None if call is None else _seen.get(call)
    if entry is None:
        return None
    runner, backend, spec, _ = entry
    uniforms = bases.JNPL.uniforms(given[0]) if spec.term == interface.JNPL else None
    return runner(backend, Inputs._make((*given, uniforms)), spec)


def remember(
    call: object, given: tuple[Any, ...], backend: str, inputs: Inputs, spec: Spec, options: Options
) -> None:
    """Note a checked call, unless its tensors had to be converted for the kernels."""
    if call is not None and all(map(_unchanged, given, inputs)):
        if len(_seen) >= _MOST:
            _seen.clear()
        _seen[call] = direct.runner(backend, inputs, spec), backend, spec, options


def forget() -> None:
    _seen.clear()


def _unchanged(given: Tensor | None, used: Tensor | None) -> bool:
    if given is None or used is None or given is used:
        return given is used
    alike = given.shape == used.shape and given.dtype == used.dtype
    return alike and given.is_contiguous() and not given.requires_grad
