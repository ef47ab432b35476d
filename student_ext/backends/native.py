"""The C++/CUDA extension: allocate its buffers and call it. csrc/pipeline.h does the work."""

import array
import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from student_ext import precision
from student_ext.backends import interface
from student_ext.backends.interface import INTEGERS, Gradients, Inputs, Needs, Shard, Spec
from student_ext.checks import checked_labels

# setup.py leaves this beside the package: for each device, why it has no kernels, or "".
_RECORD = Path(__file__).parents[1] / "build.json"
if not _RECORD.exists():
    raise ImportError("the extension is not built; in the project's folder, run: pip install .")
_SKIPPED: dict[str, str] = json.loads(_RECORD.read_text())
if _SKIPPED["cpu"]:
    raise ImportError(_SKIPPED["cpu"])

_native = importlib.import_module("student_ext._native")
_forward = torch.ops.student_ext_native.forward.default._op
_backward = torch.ops.student_ext_native.backward.default._op
_step = _native.step

_SWEEP, _WEIGH, _CLOSE = 1, 2, 4  # Stage in csrc/pipeline.h


class _Bytes(NamedTuple):
    """Bytes in csrc/layout.h."""

    part: int
    found: int
    message_fixed: int
    row: int
    slot: int
    per_class: int
    fixed: int


_BYTES = {torch.float32: _Bytes(*_native.FLOAT_BYTES), torch.float64: _Bytes(*_native.DOUBLE_BYTES)}


def why_missing(device_type: str) -> str:
    if device_type not in _SKIPPED:
        return "the extension has kernels for cpu and cuda only"
    if device_type == "cuda" and not _SKIPPED["cuda"]:
        if torch.version.hip or not torch.cuda.is_available():
            return "the CUDA kernels are built, but torch sees no NVIDIA GPU"
        return _native.why_cuda_is_unusable()
    return _SKIPPED[device_type]


def allocate(inputs: Inputs, spec: Spec) -> list[Tensor]:
    """The loss; the O(B + K) state; the unit features, then any copy of the means; kept cosines."""
    features, means, wide = inputs.features, inputs.means, inputs.dof.dtype
    batch, (classes, dim) = features.shape[0], means.shape
    operand = product = wide
    if spec.half and features.is_cuda:
        if not torch.backends.cuda.matmul.allow_fp16_accumulation:  # which rules out fp32 results
            operand = torch.float16  # unit vectors need its digits more than bf16's range
    elif spec.half and precision.cpu_has_bf16():
        operand = product = torch.bfloat16  # the CPU's product cannot return a wider dtype

    size, slots = _BYTES[wide], _slots(inputs, spec)
    state = _message_bytes(inputs, spec) + batch * (size.row + slots * size.slot)
    state += classes * size.per_class + size.fixed
    copied = 0 if means.dtype == operand == wide else classes

    kept: int | torch.SymInt = 0
    if spec.keep or (_weighs(inputs, spec) and spec.term != interface.RANK):
        pitch = _native.PITCH
        room: int | torch.SymInt = spec.workspace - _scratch(features, spec)
        if features.is_cuda:  # the unit features, and the sum and addend of their gradient
            room = torch.sym_max(room - batch * dim * (operand.itemsize + 2 * wide.itemsize), 0)
        room //= product.itemsize * pitch
        kept = pitch * torch.sym_min(
            (classes + pitch - 1) // pitch, room // torch.sym_max(batch, 1)
        )
    return [
        features.new_empty(() if spec.reduction else (batch,), dtype=wide),
        features.new_empty(state, dtype=torch.uint8),
        features.new_empty((batch + copied, dim), dtype=operand),
        features.new_empty(batch * kept, dtype=product),
    ]


def forward(inputs: Inputs, outputs: list[Tensor], spec: Spec, shard: Shard | None) -> None:
    arguments = (*inputs, *outputs, *_numbers(inputs, spec, shard))
    try:
        _forward(*arguments, _SWEEP if shard else _SWEEP | _WEIGH | _CLOSE, None)
    except (ValueError, RuntimeError):
        _explain_labels(inputs, spec, shard)
        raise
    if shard:
        message = outputs[1][: _message_bytes(inputs, spec)]
        if _weighs(inputs, spec):
            _forward(*arguments, _WEIGH, shard.gather(message))
        _forward(*arguments, _CLOSE, shard.gather(message))


def backward(
    grad: Tensor, inputs: Inputs, saved: list[Tensor], spec: Spec, needs: Needs, shard: Shard | None
) -> Gradients:
    if inputs.features.shape[0] == 0:
        return _gradients(inputs, needs, torch.zeros_like)
    gradients = _gradients(inputs, needs, torch.empty_like)
    _backward(*inputs, grad, *saved, *_numbers(inputs, spec, shard), *gradients)
    return gradients


def stepper(
    inputs: Inputs, spec: Spec, needs: Needs
) -> Callable[[Any], tuple[Tensor, Gradients]] | None:
    """For a head so small that a second call would be felt: a function from inputs like these to
    the loss and its gradients under an upstream gradient of 1. It trusts their shapes."""
    features, means, _, labels, weights = inputs[:5]
    batch, (classes, dim) = features.shape[0], means.shape
    if not (
        features.is_cpu
        and spec.reduction
        and all(t is None or type(t) in (Tensor, torch.nn.Parameter) for t in inputs)
        and all(t is None or t is labels or t.dtype == torch.float32 for t in inputs)
        and not (spec.half and precision.cpu_has_bf16())
        and 0 < batch * classes * dim <= _native.SMALL_WORK
        and batch * (classes + _native.PITCH) * 4 <= _scratch(features, spec)
    ):
        return None
    integers, reals = _numbers(inputs, spec, None)
    given = 1 if labels is None or weights is None else labels.shape[1]
    numbers = bytes(array.array("q", integers)), bytes(array.array("d", reals))
    sizes = batch, classes, dim, given

    def step(tensors: Any) -> tuple[Tensor, Gradients]:
        loss, gradients = tensors[2].new_empty(()), _gradients(tensors, needs, torch.empty_like)
        addresses = [0 if t is None else t.data_ptr() for t in (*tensors, loss, *gradients)]
        try:
            _step(*numbers, sizes, addresses)
        except RuntimeError:
            _explain_labels(Inputs._make(tensors), spec, None)
            raise
        return loss, gradients

    return step


def _gradients(inputs: Inputs, needs: Needs, like: Callable[[Tensor], Tensor]) -> Gradients:
    return (
        like(inputs[0]) if needs[0] else None,
        like(inputs[1]) if needs[1] else None,
        like(inputs[2]) if needs[2] else None,
    )


def _explain_labels(inputs: Inputs, spec: Spec, shard: Shard | None) -> None:
    """If the kernels refused a label, say so in the words of every other backend."""
    if inputs.labels is not None and inputs.labels.is_cpu:
        total = shard.total if shard else inputs.means.shape[0]
        checked_labels(inputs.labels, total, spec.ignore_index)


def _numbers(inputs: Inputs, spec: Spec, shard: Shard | None) -> tuple[tuple[float, ...], ...]:
    features = inputs.features
    stream = torch._C._cuda_getCurrentRawStream(features.get_device()) if features.is_cuda else 0
    place = (shard.offset, shard.total) if shard else (0, inputs.means.shape[0])
    return (*spec[:INTEGERS], _scratch(features, spec), *place, stream), spec[INTEGERS:]


def _scratch(features: Tensor, spec: Spec) -> int:
    """The workspace's share for the chunk in hand. A GPU needs wide chunks to stay busy."""
    return spec.workspace // (2 if features.is_cuda else 8)


def _weighs(inputs: Inputs, spec: Spec) -> bool:
    return inputs.labels is None or spec.smoothing > 0 or spec.term >= interface.CONFIDENCE


def _slots(inputs: Inputs, spec: Spec) -> int:
    labels = inputs.labels
    given = labels.shape[1] if labels is not None and labels.ndim == 2 else 1
    return given + int(spec.term == interface.JNPL)


def _message_bytes(inputs: Inputs, spec: Spec) -> int:
    size, batch = _BYTES[inputs.dof.dtype], inputs.features.shape[0]
    parts = batch + (_native.CUDA_SPARE_ROWS if inputs.features.is_cuda else 0)
    # Whole 8-byte words, so that each rank's message is aligned once they are stacked.
    records = parts * size.part + batch * _slots(inputs, spec) * size.found
    return (records + size.message_fixed + 7) // 8 * 8
