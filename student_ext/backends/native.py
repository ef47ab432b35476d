"""The C++/CUDA extension: allocate its buffers and call it. csrc/pipeline.h does the work."""

import dataclasses
import functools
import importlib
import json
import struct
from collections.abc import Callable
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
if (_native.TERMS.split(), _native.NUMBERS.split()) != ([*interface.TERMS], [*Spec._fields]):
    raise ImportError("the extension's base losses or options are not the package's: build it anew")
_OPS = torch.ops.student_ext_native

_WEIGHING = interface.CONFIDENCE, interface.RANK
_MORE_SUMS = interface.APL, interface.JNPL
_MOST_BEST = 256  # beyond this, keeping each row's best in order costs more than torch's topk
_MOST_BEST_ON_CUDA = 32  # a warp keeps the list
_MOST_SCRATCH = 1 << 30  # bytes. Wider chunks gain nothing
_HALF_PACK = 8  # kHalfPack in csrc/problem.h
_ALIGNMENT = 256  # bytes, of the matrices in the saved buffer, as cuBLAS likes them
_SWEEP, _WEIGH, _CLOSE = 1, 2, 4  # Stage in csrc/pipeline.h


def why_missing(device_type: str) -> str:
    if device_type not in _SKIPPED:
        return "the extension has kernels for cpu and cuda only"
    if device_type == "cuda" and not _SKIPPED["cuda"]:
        if torch.version.hip or not torch.cuda.is_available():
            return "the CUDA kernels are built, but torch sees no NVIDIA GPU"
        return _native.why_cuda_is_unusable()
    return _SKIPPED[device_type]


@dataclasses.dataclass
class _Plan:
    """What the extension needs beside the inputs. It is worked out once for each kind of call."""

    loss: tuple[int, ...]  # its shape
    size: int  # of the saved buffer: the O(B + K) state, the unit rows, and the kept cosines
    message: int  # how many bytes at its start go to the other ranks
    weighs: bool  # whether there is a second sweep
    numbers: tuple[Any, ...]  # Numbers in csrc/numbers.h

    @functools.cached_property
    def packed(self) -> Tensor:
        """The numbers as bytes, since torch would convert a list anew in every call."""
        packed = bytearray(struct.pack(_native.NUMBERS_FORMAT, *self.numbers))
        return torch.frombuffer(packed, dtype=torch.uint8)

    def outputs(self, wide: Tensor) -> list[Tensor]:
        return [wide.new_empty(self.loss), wide.new_empty(self.size, dtype=torch.uint8)]


def _plan(inputs: Inputs, spec: Spec, shard: Shard | None, make: Callable[..., _Plan]) -> _Plan:
    features, means, dof, labels = inputs[:4]
    operand = dof.dtype
    if spec.half and features.is_cuda:
        if not torch.backends.cuda.matmul.allow_fp16_accumulation:  # which rules out fp32 results
            operand = torch.float16  # unit vectors need its digits more than bf16's range
    elif spec.half and precision.cpu_has_bf16():
        operand = torch.bfloat16
    gpu = features.get_device() if features.is_cuda else None
    sizes = features.shape[0], means.shape, None if labels is None else labels.shape[1:]
    return make(spec, *sizes, means.dtype, operand, dof.dtype, gpu, shard and shard[:2])


def _new_plan(
    spec: Spec,
    batch: int,
    means: torch.Size,
    labels: torch.Size | None,
    stored: torch.dtype,
    operand: torch.dtype,
    wide: torch.dtype,
    gpu: int | None,
    place: tuple[int, int] | None,
) -> _Plan:
    """`labels` is the shape of one row's labels, and `stored` the dtype of the means."""
    (classes, dim), size = means, _native.DOUBLE if wide == torch.float64 else _native.FLOAT
    is_cuda = gpu is not None
    weighs = labels is None or spec.smoothing > 0 or spec.term in _WEIGHING
    draws = spec.term == interface.JNPL and spec.link != interface.TEMPERED
    slots = (labels[0] if labels else 1) + (1 if draws else 0)
    parts = batch + (_native.CUDA_SPARE_ROWS if is_cuda else 0)
    # Whole 8-byte words, so that each rank's message is aligned once they are stacked.
    message = _round_up(parts * size["part"] + batch * slots * size["found"] + size["padding"], 8)
    state = message + batch * (size["row"] + slots * size["slot"]) + classes * size["class"]
    units_at = _round_up(state + size["fixed"], _ALIGNMENT)

    pack = _HALF_PACK if operand == torch.float16 else 1
    copied = 0 if stored == operand == wide else classes
    units = (batch + _round_up(copied, pack)) * _round_up(dim, pack) * operand.itemsize
    kept_at = units_at + _round_up(units, _ALIGNMENT)

    # The workspace's share for the chunk in hand. A GPU needs wide chunks to stay busy.
    scratch = min(spec.workspace // (2 if is_cuda else 8), _MOST_SCRATCH)
    product = wide if is_cuda else operand  # the CPU's product cannot return a wider dtype
    kept: Any = 0
    if spec.keep or (weighs and spec.term != interface.RANK):
        room: Any = spec.workspace - scratch
        if is_cuda:  # the unit features, and the sum and addend of their gradient
            room = torch.sym_max(room - batch * dim * (operand.itemsize + 2 * wide.itemsize), 0)
        room //= product.itemsize * _native.PITCH * torch.sym_max(batch, 1)
        one_sum = not (weighs or spec.link == interface.BOUNDED or spec.term in _MORE_SUMS)
        fused = operand == torch.float16 and one_sum  # FusedStep::serves in csrc/cuda/fused/step.h
        wanted = _round_up(classes, 64) // 2 if fused else classes  # a float holds two of E
        kept = torch.sym_min(_round_up(wanted, _native.PITCH), room * _native.PITCH)
        if fused and dim <= _native.most_flash_dim(gpu):  # [B, D] floats, and not E
            kept = _round_up(dim, _native.PITCH)

    end, dtypes = kept_at + batch * kept * product.itemsize, precision.FLOATS.index
    layout = dtypes(operand), dtypes(product), units_at, kept_at, end
    numbers = *spec, *(place or (0, classes)), scratch, *layout
    return _Plan(() if spec.reduction else (batch,), end, message, weighs, numbers)


_known_plan = functools.lru_cache(maxsize=256)(_new_plan)


def allocate(inputs: Inputs, spec: Spec) -> list[Tensor]:
    return _plan(inputs, spec, None, _new_plan).outputs(inputs.dof)  # symbolic sizes have no hash


def forward(inputs: Inputs, spec: Spec, shard: Shard | None) -> list[Tensor]:
    plan = _plan(inputs, spec, shard, _known_plan)
    outputs = plan.outputs(inputs.dof)
    _call(_OPS.forward, inputs, plan, *outputs, _SWEEP if shard else _SWEEP | _WEIGH | _CLOSE, None)
    if shard:
        for stage in (_WEIGH, _CLOSE) if plan.weighs else (_CLOSE,):
            peers = shard.gather(outputs[1][: plan.message])
            _call(_OPS.forward, inputs, plan, *outputs, stage, peers)
    return outputs


def backward(
    grad: Tensor, inputs: Inputs, saved: list[Tensor], spec: Spec, needs: Needs, shard: Shard | None
) -> Gradients:
    has_rows = inputs.features.shape[0] > 0
    like: Any = torch.empty_like if has_rows else torch.zeros_like
    gradients: Any = [like(inputs[i]) if needs[i] else None for i in range(3)]
    if has_rows:
        plan = _plan(inputs, spec, shard, _known_plan)
        _call(_OPS.backward, inputs, plan, grad, *saved, *gradients)
    return tuple(gradients)


def best(inputs: Inputs, spec: Spec, temperature: Tensor, k: int) -> Best | None:
    if k > (_MOST_BEST_ON_CUDA if inputs.features.is_cuda else _MOST_BEST):
        return None
    plan, z = _plan(inputs, spec, None, _known_plan), inputs.dof.new_empty(len(inputs.features), k)
    (log_sum, state), classes = plan.outputs(inputs.dof), torch.empty_like(z, dtype=torch.int64)
    _call(_OPS.best, inputs, plan, log_sum, state, temperature, z, classes)
    return Best(z, classes, log_sum)


def draw(labels: Tensor, key: Tensor, tally: Tensor, draw: Draw) -> Drawn:
    rows, prior = labels.new_empty(draw.count), labels.new_empty(draw.count, dtype=draw.wide)
    drawn, ordered = Drawn(rows, prior, torch.empty_like(labels)), labels.flatten().sort().values
    _OPS.draw.default(labels, ordered, key, tally, draw[:5], *drawn, _stream(labels))
    return drawn


def adam(rows: Rows, adam: Adam) -> None:
    _OPS.adam.default(*rows, adam, _stream(rows.parameter))


def _call(op: Any, inputs: Inputs, plan: _Plan, *rest: Any) -> None:
    try:
        op.default(*inputs, plan.packed, _stream(inputs.features), *rest)
    except MemoryError as error:
        advice = "is out of memory for the head's tiles; a smaller workspace may fit"
        raise torch.OutOfMemoryError(f"{inputs.features.device} {advice}") from error


def _stream(tensor: Tensor) -> int:
    return torch_private.raw_stream(tensor.get_device()) if tensor.is_cuda else 0


def _round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step
