"""The Triton backend: its buffers, and the order of its launches. docs/triton.md explains them.

forward   prepare;  sweep;  [settle;  weigh];  close
backward  each chunk: tile, products;  finish
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from student_ext.backends import interface
from student_ext.backends.interface import Gradients, Inputs, Needs, Shard, Spec
from student_ext.checks import checked_labels
from student_ext.triton_kernels import close, finish, problem, sums
from student_ext.triton_kernels.language import INTERPRETED
from student_ext.triton_kernels.plan import (
    GRAIN,
    Plan,
    Sizes,
    ceil_div,
    chip_of,
    configure,
    numbers,
    round_up,
    weighs,
)
from student_ext.triton_kernels.prepare import prepare
from student_ext.triton_kernels.problem import Problem
from student_ext.triton_kernels.products import products
from student_ext.triton_kernels.sweep import sweep, weigh
from student_ext.triton_kernels.tile import find_peak, tile
from student_ext.triton_kernels.tiles import Tile

# Up to this many slots, `close` sorts them by counting, which costs their square but no launch.
COUNTING_SORT = 4096
_MOST = 2**31 - 1024  # classes, slots and places inside one tile have 32 bits; offsets have 64
_HEAD, _CLASS_BLOCK = int(problem.HEAD), int(problem.CLASS_BLOCK)


def why_missing(device_type: str) -> str:
    if device_type == "cpu":
        return "" if INTERPRETED else "Triton runs on the CPU only under TRITON_INTERPRET=1"
    if device_type != "cuda":
        return "the Triton kernels are for cuda only"
    if torch.version.hip or not torch.cuda.is_available():
        return "torch sees no NVIDIA GPU"
    for device in range(torch.cuda.device_count()):
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            return (
                f"the Triton kernels need compute capability 8.0; GPU {device} has {major}.{minor}"
            )
    return ""


def allocate(inputs: Inputs, spec: Spec) -> list[Tensor]:
    """The loss, then Problem's record, index, terms, unit features, unit means and kept gaps."""
    features, wide = inputs.features, inputs.dof.dtype
    batch, classes = features.shape[0], inputs.means.shape[0]
    operand = torch.float16 if spec.half else wide
    sizes = Sizes.of(inputs, spec)
    blocks = ceil_div(classes, _CLASS_BLOCK)
    kept = 0
    if spec.term != interface.RANK and (spec.keep or weighs(inputs, spec)):
        kept = batch * round_up(classes, GRAIN)
        room = spec.workspace // (4 * operand.itemsize)
        kept *= torch.sym_min(room // torch.sym_max(kept, 1), 1)  # all of them, or none
    return [
        features.new_empty(() if spec.reduction else (batch,), dtype=wide),
        features.new_empty((batch, sizes.record), dtype=wide),
        features.new_empty(_HEAD + batch * (2 * sizes.slots + 1), dtype=torch.int32),
        features.new_empty(
            _HEAD + blocks * (int(problem.CLASS_FIELDS) * _CLASS_BLOCK + 1), dtype=wide
        ),
        features.new_empty((batch, sizes.pitch), dtype=operand),
        features.new_empty((classes, sizes.pitch), dtype=operand),
        features.new_empty(kept, dtype=operand),
    ]


def forward(inputs: Inputs, outputs: list[Tensor], spec: Spec, shard: Shard | None) -> None:
    if inputs.features.shape[0] == 0:
        for output in outputs:
            output.zero_()
        return
    p, plan = _describe(inputs, outputs[1:], spec, shard)
    config, batch, classes = plan.config, plan.batch, plan.classes
    offset, total = (shard.offset, shard.total) if shard else (0, classes)
    if max(total, batch * config.slots, config.pitch * 256) > _MOST:
        raise ValueError(
            f"backend 'triton' takes up to {_MOST} classes and labels and {_MOST // 256} "
            f"dimensions, but has {total}, {batch * config.slots} and {config.dim}"
        )
    if inputs.labels is not None and inputs.labels.is_cpu:
        checked_labels(inputs.labels, total, spec.ignore_index)
    place = (batch, classes, offset)
    row_programs = ceil_div(batch, int(close.ROWS))
    fields = int(sums.POWER) + config.powers

    with _on(inputs.features.device):
        programs = ceil_div(batch, config.whole_rows) + ceil_div(classes, config.whole_rows)
        # Without `debug` Triton drops the label's assert; with it alone, it adds others.
        prepare[(programs + ceil_div(classes, _CLASS_BLOCK),)](
            p, *place, total, spec.ignore_index, config, debug=True, sanitize_overflow=False
        )
        parts, count = p.terms, 0
        if spec.term != interface.RANK:
            parts, count = _sweep(sweep, plan.tile("sweep"), fields, p, plan, offset)
        if shard:
            message = p.terms.new_zeros((fields + 3 * config.slots, batch))
            close.summarise[(row_programs,)](p, message, parts, count, *place, config)
            parts = shard.gather(message)
            count = len(parts)

        dense, dense_count = None, 0
        if config.weighs:
            close.settle[(row_programs,)](p, parts, count, *place, config)
            fields = int(sums.DENSE_FIELDS)
            dense, dense_count = _sweep(weigh, plan.tile("weigh"), fields, p, plan, offset)
            if shard:
                message, peak = dense.sum(0), int(sums.DENSE_PEAK)
                message[peak] = dense[:, peak].amax(0)
                dense, dense_count = shard.gather(message), count

        slots = batch * config.slots
        sorters = ceil_div(slots, int(close.ROWS)) if slots <= COUNTING_SORT else 0
        totals = p.terms.new_empty(3 * row_programs)
        close.close[(row_programs + sorters,)](
            p, outputs[0], parts, count, dense, dense_count, totals, *place, config
        )


def _sweep(
    kernel: Any, shape: Tile, fields: int, p: Problem, plan: Plan, offset: int
) -> tuple[Tensor, int]:
    count = plan.parts(shape, fields)
    parts = p.terms.new_empty((count, fields, plan.batch))
    kernel[(count * ceil_div(plan.batch, shape.rows),)](
        p, parts, count, plan.batch, plan.classes, offset, plan.config, shape, **_options(shape)
    )
    return parts, count


def backward(
    grad: Tensor, inputs: Inputs, saved: list[Tensor], spec: Spec, needs: Needs, shard: Shard | None
) -> Gradients:
    empty = inputs.features.shape[0] == 0
    make = torch.zeros_like if empty else torch.empty_like
    gradients = (
        make(inputs.features) if needs[0] else None,
        make(inputs.means) if needs[1] else None,
        make(inputs.dof) if needs[2] else None,
    )
    if not empty:
        p, plan = _describe(inputs, saved, spec, shard)
        with _on(grad.device):
            _differentiate(p, plan, grad, gradients, shard.offset if shard else 0)
    return gradients


def _differentiate(p: Problem, plan: Plan, grad: Tensor, gradients: Gradients, offset: int) -> None:
    config, batch, classes = plan.config, plan.batch, plan.classes
    features, means, dof = (gradient is not None for gradient in gradients)
    shape, product = plan.tile("weighted tile" if config.weighs else "tile"), plan.tile("products")
    row_blocks = ceil_div(batch, shape.rows)
    splits = plan.splits(product) if features else 0
    taken = max(splits - 1, 0) * batch * config.pitch * plan.itemsize
    chunk = plan.chunk(shape, taken + (0 if p.kept is None else p.kept.nbytes))
    g = problem.Gradients(
        grad,
        p.terms.new_empty(1) if config.half and config.reduction == "none" else None,
        *gradients,
        p.unit_means.new_empty(batch * chunk),
        p.terms.new_empty(row_blocks * 2 * chunk) if means or dof else None,
        p.terms.new_empty(splits * batch * config.pitch) if features else None,
    )
    if g.peak is not None:
        find_peak[(1,)](p, g, batch, config)

    across = ceil_div(config.pitch, product.columns)
    feature_programs = splits * ceil_div(batch, product.rows) * across
    for first in range(0, classes, chunk):
        width = round_up(min(chunk, classes - first), GRAIN)
        where = (first // GRAIN, width // GRAIN)
        tile[(row_blocks * ceil_div(width, shape.columns),)](
            p, g, *where, batch, classes, offset, config, shape, **_options(shape)
        )
        class_programs = ceil_div(width, product.rows) * (across if means else dof)
        products[(feature_programs + class_programs,)](
            p, g, *where, splits, row_blocks, batch, classes, config, product, **_options(product)
        )

    slots, order = batch * config.slots, None
    if (means or dof) and slots > COUNTING_SORT:
        order = p.index[_HEAD : _HEAD + slots].argsort(stable=True)
    across = ceil_div(config.dim, int(finish.COLUMNS)) if means else dof
    programs = ceil_div(batch, config.whole_rows) * features
    programs += ceil_div(slots, int(finish.SLOTS)) * across
    finish.finish[(programs,)](
        p, g, order, splits, batch, classes, offset, config, num_warps=8, maxnreg=128
    )


def _describe(
    inputs: Inputs, saved: list[Tensor], spec: Spec, shard: Shard | None
) -> tuple[Problem, Plan]:
    features, classes = inputs.features, inputs.means.shape[0]
    config = configure(inputs, spec, shard is not None)
    reals = numbers(spec, shard.total if shard else classes, inputs.dof.dtype == torch.float64)
    *state, kept = saved
    p = Problem._make((*inputs, *state, kept if kept.numel() else None, reals))
    return p, Plan(config, features.shape[0], classes, spec.workspace, chip_of(features.device))


def _options(shape: Tile) -> dict[str, int | None]:
    return {"num_warps": shape.warps, "num_stages": shape.stages, "maxnreg": shape.registers}


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, and on torch's current stream there."""
    return torch.cuda.device(device) if device.type == "cuda" else _quietly()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The interpreter's numpy would warn of overflow in lanes that are masked afterwards."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        yield
