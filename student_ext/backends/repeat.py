"""A call that looks like an earlier one skips the checks, which cost more than a small head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from student_ext.backends import direct
from student_ext.backends.interface import Inputs, Spec
from student_ext.options import Options
from student_ext.targets import MixedTarget

_MOST = 512

# Each entry holds its Options, so that no other object can come to have the id in its key.
seen: dict[object, tuple[Callable[..., Tensor], Options]] = {}


def identify(
    features: Tensor, classes: tuple[Any, ...], target: Any, options: Options
) -> tuple[object, tuple[Any, ...]]:
    """All that the checks, the choice of backend and the Spec depend on, or None under a trace;
    and the caller's tensors, unchecked, in the order of `Inputs` up to the uniforms."""
    if direct.is_traced() or torch._C._are_functorch_transforms_active():
        return None, ()
    means, dof, raw, weight = classes
    autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    key: list[object] = [id(options), raw, torch.is_grad_enabled(), autocast]
    given: tuple[Any, ...]
    try:
        if type(target) is MixedTarget:
            given = features, means, dof, *target, weight
        elif target.dtype.is_floating_point:
            given = features, means, dof, None, target, weight
        else:
            given = features, means, dof, target, None, weight
        for t in given:
            key += (
                (None,)
                if t is None
                else (type(t), t.is_contiguous(), t.shape, t.dtype, t.device, t.requires_grad)
            )
    except (AttributeError, RuntimeError):  # not a dense tensor: the checks will say so
        return None, ()
    return tuple(key), given


def remember(
    key: object, given: tuple[Any, ...], backend: str, inputs: Inputs, spec: Spec, options: Options
) -> None:
    """Note a checked call, unless its tensors had to be converted for the kernels."""
    if key is not None and all(map(_unchanged, given, inputs)):
        if len(seen) >= _MOST:
            seen.clear()
        seen[key] = direct.repeater(backend, inputs, spec), options


def _unchanged(given: Tensor | None, used: Tensor | None) -> bool:
    if given is None or used is None or given is used:
        return given is used
    alike = given.shape == used.shape and given.dtype == used.dtype
    return alike and given.is_contiguous() and not given.requires_grad
