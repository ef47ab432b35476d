"""The usual call, handed straight to a backend that checks every tensor itself.

Python's checks take as long as a small head's step, so they run only after a refusal.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from student_ext import torch_private
from student_ext.backends import autograd, choice, interface, passes
from student_ext.backends.autograd import Call
from student_ext.backends.counting import Counting
from student_ext.loss import precision
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.targets import MixedTarget


def loss(
    features: Tensor, classes: Classes, target: object, options: Options, counting: Counting | None
) -> Tensor | None:
    """The loss of unchecked input, or None where `Passes` must see to it."""
    means, dof, raw, weight, prior, total = classes
    if torch_private.is_traced() or not (
        type(features) is Tensor
        and (parts := _parts(target))
        and (features.ndim, means.shape[:1]) == (2, (total,))
        and means.dtype == torch.float32
        and (means.requires_grad and torch.is_grad_enabled())
        and not torch_private.needs_plain_operations()
        and not (counting and counting.groups)
        and choice.has_kernel(options)
    ):
        return None
    half = precision.wants_half(features)
    if not (call := _call(options, total, raw, features.device, features.dtype, half)):
        return None
    inputs = interface.Inputs(features.contiguous(), means, dof, *parts, weight, None, prior)
    try:
        if inputs.weights is not None and not _counts_weighted_labels(call, inputs):
            return None
        return autograd.run(call, inputs, counting)
    except (ValueError, RuntimeError):
        return None


def _parts(target: object) -> tuple[Tensor | None, Tensor | None] | None:
    """The labels and weights, if they have the kernels' dtypes."""
    if type(target) is Tensor:
        if target.dtype == torch.int64:
            return target, None
        return (None, target.detach()) if target.dtype == torch.float32 else None
    if type(target) is MixedTarget and type(target.labels) is type(target.weights) is Tensor:
        return (target.labels, target.weights.detach()) if target.labels.numel() else None
    return None


def _counts_weighted_labels(call: Call, inputs: interface.Inputs) -> bool:
    """Only the CPU's small step does."""
    kernels: Any = choice.kernels(call.backend)
    return call.backend == "native" and kernels.is_small(inputs, call.spec)


@functools.lru_cache(maxsize=256)
def _call(
    options: Options, total: int, raw: bool, device: torch.device, dtype: torch.dtype, half: bool
) -> Call | None:
    backend = choice.fastest(device.type) if options.backend == "auto" else options.backend
    on_cpu = (backend, device.type, dtype, half) == ("native", "cpu", torch.float32, False)
    on_triton = backend == "triton" and dtype != torch.float64
    if not (on_cpu or on_triton) or choice.why_missing(backend, device.type):
        return None
    spec = passes.make_spec(options, total, raw, half, keep=True)
    if options.regularizer or options.negatives or options.sparse or spec.term == interface.JNPL:
        return None
    eager = functools.partial(passes.eager_loss, options, raw, total)
    return Call(backend, spec, None, eager if options.backend == "auto" else None)
