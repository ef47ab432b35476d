"""The C++/CUDA extension. Its ops, in csrc/ops.cpp, check their tensors and allocate results."""

import functools
import importlib
import json
import struct
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from student_ext import torch_private
from student_ext.backends import interface
from student_ext.backends.interface import Adam, Gradients, Inputs, Needs, Rows, Shard, Spec
from student_ext.loss import precision
from student_ext.loss.logits import Best
from student_ext.loss.sampling import Draw, Drawn

# setup.py leaves this beside the package: for each device, why it has no kernels, or "".
_RECORD = Path(__file__).parents[1] / "build.json"
if not _RECORD.exists():
    raise ImportError("the extension is not built; in the project's folder, run: pip install .")
_SKIPPED: dict[str, str] = json.loads(_RECORD.read_text())
if _SKIPPED["cpu"]:
    raise ImportError(_SKIPPED["cpu"])

_native = importlib.import_module("student_ext._native")
if getattr(_native, "NAMES", "").split() != [*interface.TERMS, *Spec._fields, *Shard._fields[:2]]:
    raise ImportError("the extension's base losses or options are not the package's: build it anew")
_OPS = torch.ops.student_ext_native

# A warp keeps a row's best classes. On the CPU, more than this cost more than torch's topk.
_MOST_BEST = {"cuda": 32, "cpu": 256}


def why_missing(device_type: str) -> str:
    if device_type not in _SKIPPED:
        return "the extension has kernels for cpu and cuda only"
    if device_type == "cuda" and not _SKIPPED["cuda"]:
        if torch.version.hip or not torch.cuda.is_available():
            return "the CUDA kernels are built, but torch sees no NVIDIA GPU"
        return _native.why_cuda_is_unusable()
    return _SKIPPED[device_type]


def allocate(inputs: Inputs, spec: Spec) -> list[Tensor]:
    features, means, dof, labels = inputs[:4]
    (batch, dim), classes = features.shape, means.shape[0]
    dtypes = map(precision.FLOATS.index, (means.dtype, dof.dtype))
    kind = int(dim), *dtypes, labels is None, features.is_cuda, features.get_device()
    numbers = struct.pack(_native.NUMBERS_FORMAT, *_as_served(spec, features), 0, 0)
    # These are the formulas of Footprint in csrc/footprint.h.
    fixed, row, label, per_class, step, cell, room, row_room = _native.footprint(numbers, *kind)
    fits = torch.sym_max(room - batch * row_room, 0) // (torch.sym_max(batch, 1) * step * cell)
    row += torch.sym_min((classes + step - 1) // step, fits) * step * cell
    row += label * (1 if labels is None or labels.ndim == 1 else labels.shape[1])
    saved = dof.new_empty(fixed + batch * row + classes * per_class, dtype=torch.uint8)
    return [dof.new_empty(() if spec.reduction else (batch,)), saved]


def forward(inputs: Inputs, spec: Spec, shard: Shard | None) -> list[Tensor]:
    loss, saved, stage, message = _call(_OPS.forward, inputs, spec, shard)
    while stage and shard:  # the ranks exchange the start of the saved buffer between stages
        peers = shard.gather(saved[:message])
        stage = _call(_OPS.resume, inputs, spec, shard, loss, saved, stage, peers)
    return [loss, saved]


def backward(
    grad: Tensor, inputs: Inputs, saved: list[Tensor], spec: Spec, needs: Needs, shard: Shard | None
) -> Gradients:
    return _call(_OPS.backward, inputs, spec, shard, grad, *saved, *needs)


def best(inputs: Inputs, spec: Spec, temperature: Tensor, k: int) -> Best | None:
    if k > _MOST_BEST["cuda" if inputs.features.is_cuda else "cpu"]:
        return None
    return Best(*_call(_OPS.best, inputs, spec, None, temperature, k))


def draw(labels: Tensor, key: Tensor, tally: Tensor, draw: Draw) -> Drawn:
    rows, prior = labels.new_empty(draw.count), labels.new_empty(draw.count, dtype=draw.wide)
    drawn, ordered = Drawn(rows, prior, torch.empty_like(labels)), labels.flatten().sort().values
    _OPS.draw.default(labels, ordered, key, tally, draw[:5], *drawn, _stream(labels))
    return drawn


def adam(rows: Rows, adam: Adam) -> None:
    _OPS.adam.default(*rows, adam, _stream(rows.parameter))


def _call(op: Any, inputs: Inputs, spec: Spec, shard: Shard | None, *rest: Any) -> Any:
    features = inputs.features
    numbers = _numbers(_as_served(spec, features), *(shard[:2] if shard else (0, 0)))
    try:
        return op.default(*inputs, numbers, _stream(features), *rest)
    except MemoryError as error:
        # Tools that search for a batch size look for torch's first four words.
        where = f"{features.device.type.upper()} out of memory."
        raise torch.OutOfMemoryError(f"{where} {error}; a smaller workspace may help") from error


def _as_served(spec: Spec, features: Tensor) -> Spec:
    """`spec`, with half-precision products only where they are quick and give float32 sums."""
    return spec if not spec.half or precision.has_half(features) else spec._replace(half=0)


@functools.lru_cache(256)
def _numbers(spec: Spec, offset: int, total: int) -> Tensor:
    """Numbers in csrc/numbers.h, as bytes, since torch would convert a list anew in every call."""
    packed = bytearray(struct.pack(_native.NUMBERS_FORMAT, *spec, offset, total))
    return torch.frombuffer(packed, dtype=torch.uint8)


def _stream(tensor: Tensor) -> int:
    return torch_private.raw_stream(tensor.get_device()) if tensor.is_cuda else 0
