"""The C++/CUDA extension: allocate its buffers and call it. csrc/pipeline.h does the work."""

import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from student_ext import torch_private
from student_ext.backends import interface
from student_ext.backends.interface import (
    INTEGERS,
    Adam,
    Gradients,
    Inputs,
    Needs,
    Rows,
    Shard,
    Spec,
)
from student_ext.loss import precision
from student_ext.loss.checks import checked_labels
from student_ext.loss.sampling import Draw, Drawn

# setup.py leaves this beside the package: for each device, why it has no kernels, or "".
_RECORD = Path(__file__).parents[1] / "build.json"
if not _RECORD.exists():
    raise ImportError("the extension is not built; in the project's folder, run: pip install .")
_SKIPPED: dict[str, str] = json.loads(_RECORD.read_text())
if _SKIPPED["cpu"]:
    raise ImportError(_SKIPPED["cpu"])

_native = importlib.import_module("student_ext._native")
_NUMBERS = list(Spec._fields)
_NUMBERS[INTEGERS:INTEGERS] = "scratch", "offset", "total", "stream"  # as `_call` passes them
if (_native.TERMS.split(), _native.NUMBERS.split()) != (list(interface.TERMS), _NUMBERS):
    raise ImportError("the extension's base losses or options are not the package's: build it anew")
_forward, _backward, _best, _draw, _adam = (
    getattr(torch.ops.student_ext_native, name).default
    for name in ("forward", "backward", "best", "draw", "adam")
)

_WEIGHING = interface.CONFIDENCE, interface.RANK
_MOST_BEST = 256  # beyond this, keeping each row's best in order costs more than torch's topk
_MOST_BEST_ON_CUDA = 32  # a warp keeps the list
_MOST_FLASH_DIM = 256  # up to here, csrc/cuda/fused/step.h keeps [B, D] floats and not E
_HALF_PACK = 8  # kHalfPack in csrc/problem.h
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
    pack = _HALF_PACK if operand == torch.float16 else 1
    copied = 0 if means.dtype == operand == wide else classes
    units = batch + (copied + pack - 1) // pack * pack, (dim + pack - 1) // pack * pack

    kept: int | torch.SymInt = 0
    weighs = _weighs(inputs, spec)
    if spec.keep or (weighs and spec.term != interface.RANK):
        pitch, fused = _native.PITCH, operand == torch.float16 and _has_one_sum(inputs, spec)
        room: int | torch.SymInt = spec.workspace - _scratch(features, spec)
        if features.is_cuda:  # the unit features, and the sum and addend of their gradient
            room = torch.sym_max(room - batch * dim * (operand.itemsize + 2 * wide.itemsize), 0)
        room //= product.itemsize * pitch * torch.sym_max(batch, 1)
        wanted = (classes + 63) // 64 * 32 if fused else classes  # a float holds two of E
        kept = pitch * torch.sym_min((wanted + pitch - 1) // pitch, room)
        if fused and dim <= _MOST_FLASH_DIM:
            kept = (dim + pitch - 1) // pitch * pitch
    return [
        features.new_empty(() if spec.reduction else (batch,), dtype=wide),
        features.new_empty(state, dtype=torch.uint8),
        features.new_empty(units, dtype=operand),
        features.new_empty(batch * kept, dtype=product),
    ]


def forward(inputs: Inputs, spec: Spec, shard: Shard | None) -> list[Tensor]:
    outputs, stages = allocate(inputs, spec), _SWEEP if shard else _SWEEP | _WEIGH | _CLOSE
    _call(_forward, inputs, spec, shard, *outputs, stages, None)
    if shard:
        message = outputs[1][: _message_bytes(inputs, spec)]
        for stage in (_WEIGH, _CLOSE) if _weighs(inputs, spec) else (_CLOSE,):
            _call(_forward, inputs, spec, shard, *outputs, stage, shard.gather(message))
    return outputs


def backward(
    grad: Tensor,
    inputs: Inputs,
    saved: list[Tensor],
    spec: Spec,
    needs: Needs,
    shard: Shard | None,
) -> Gradients:
    empty = inputs.features.shape[0] == 0
    like = torch.zeros_like if empty else torch.empty_like
    features, means, dof = (
        like(t) if need else None for t, need in zip(inputs[:3], needs, strict=True)
    )
    if not empty:
        _call(_backward, inputs, spec, shard, grad, *saved, features, means, dof)
    return features, means, dof


def best(
    inputs: Inputs, spec: Spec, temperature: Tensor, k: int
) -> tuple[Tensor, Tensor, Tensor] | None:
    if k > (_MOST_BEST_ON_CUDA if inputs.features.is_cuda else _MOST_BEST):
        return None
    outputs, z = allocate(inputs, spec), inputs.dof.new_empty(inputs.features.shape[0], k)
    classes = torch.empty_like(z, dtype=torch.int64)
    _call(_best, inputs, spec, None, *outputs, temperature, z, classes)
    return z, classes, outputs[0]


def draw(labels: Tensor, key: Tensor, tally: Tensor, draw: Draw) -> Drawn:
    rows, prior = labels.new_empty(draw.count), labels.new_empty(draw.count, dtype=draw.wide)
    drawn, ordered = Drawn(rows, prior, torch.empty_like(labels)), labels.flatten().sort().values
    try:
        _draw(labels, ordered, key, tally, draw[:5], *drawn, _stream(labels))
    except (ValueError, RuntimeError):
        checked_labels(labels, draw.total, draw.ignore_index)  # in every backend's words
        raise
    return drawn


def adam(rows: Rows, adam: Adam) -> None:
    _adam(*rows, adam, _stream(rows.parameter))


def _call(
    op: Callable[..., Any], inputs: Inputs, spec: Spec, shard: Shard | None, *rest: Any
) -> Any:
    features = inputs.features
    offset, total = shard[:2] if shard else (0, inputs.means.shape[0])
    integers = (*spec[:INTEGERS], _scratch(features, spec), offset, total, _stream(features))
    try:
        return op(*inputs, integers, spec[INTEGERS:], *rest)
    except MemoryError as error:
        raise torch.OutOfMemoryError(
            f"{features.device} is out of memory for the head's tiles; a smaller workspace may fit"
        ) from error
    except (ValueError, RuntimeError):
        if inputs.labels is not None and inputs.labels.is_cpu:
            checked_labels(inputs.labels, total, spec.ignore_index)  # in every backend's words
        raise


def _stream(tensor: Tensor) -> int:
    return torch_private.raw_stream(tensor.get_device()) if tensor.is_cuda else 0


def _scratch(features: Tensor, spec: Spec) -> int:
    """The workspace's share for the chunk in hand. A GPU needs wide chunks to stay busy."""
    return spec.workspace // (2 if features.is_cuda else 8)


def _weighs(inputs: Inputs, spec: Spec) -> bool:
    return inputs.labels is None or spec.smoothing > 0 or spec.term in _WEIGHING


def _has_one_sum(inputs: Inputs, spec: Spec) -> bool:
    more = spec.link == interface.BOUNDED or spec.term in (interface.APL, interface.JNPL)
    return not (more or _weighs(inputs, spec))


def _slots(inputs: Inputs, spec: Spec) -> int:
    labels = inputs.labels
    given = labels.shape[1] if labels is not None and labels.ndim == 2 else 1
    return given + int(spec.term == interface.JNPL and spec.link != interface.TEMPERED)


def _message_bytes(inputs: Inputs, spec: Spec) -> int:
    size, batch = _BYTES[inputs.dof.dtype], inputs.features.shape[0]
    parts = batch + (_native.CUDA_SPARE_ROWS if inputs.features.is_cuda else 0)
    # Whole 8-byte words, so that each rank's message is aligned once they are stacked.
    records = parts * size.part + batch * _slots(inputs, spec) * size.found
    return (records + size.message_fixed + 7) // 8 * 8
