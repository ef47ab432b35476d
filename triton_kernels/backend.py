"""The Triton backend: its buffers, and the order of its launches. docs/triton.md explains them.

forward   prepare;  sweep;  [settle;  weigh];  close
backward  each chunk: tile, products;  finish
"""

from typing import Any

import torch
from torch import Tensor

from student_ext.backends import interface
from student_ext.backends.interface import Gradients, Inputs, Needs, Shard, Spec
from student_ext.loss.checks import checked_labels
from student_ext.triton_kernels import close, finish, problem, sums
from student_ext.triton_kernels.language import INTERPRETED
from student_ext.triton_kernels.launch import Launcher, on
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

# Up to this many slots, `close` sorts them by counting, which costs their square but no launch.
COUNTING_SORT = 4096
_MOST = 2**31 - 1024  # classes, slots and places inside one tile have 32 bits; offsets have 64
# Without `debug` Triton drops the label's assert; with that alone, it adds asserts of its own.
_WITH_ASSERTS = {"debug": True, "sanitize_overflow": False}
# With a product fused into a sum across lanes, they would store different roundings in one place.
_UNFUSED = {"enable_fp_fusion": False}
_CLOSE_ROWS = int(close.ROWS)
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
    kept: Any = 0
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
    row_programs = ceil_div(batch, _CLOSE_ROWS)
    fields = int(sums.POWER) + config.powers
    device = inputs.features.device
    launch = Launcher((*p[:-1], outputs[0]), device, config, spec.ignore_index)

    with on(device):
        programs = ceil_div(batch, config.whole_rows) + ceil_div(classes, config.whole_rows)
        programs += ceil_div(classes, _CLASS_BLOCK)
        launch(prepare, programs, p, *place, total, spec.ignore_index, config, **_WITH_ASSERTS)
        parts, count = p.terms, 0
        if spec.term != interface.RANK:
            parts, count = _sweep(launch, sweep, fields, p, plan, offset)
        if shard:
            message = p.terms.new_zeros((fields + 3 * config.slots, batch))
            launch(close.summarise, row_programs, p, message, parts, count, *place, config)
            parts = shard.gather(message)
            count = len(parts)

        dense, dense_count = None, 0
        if config.weighs:
            launch(close.settle, row_programs, p, parts, count, *place, config, **_UNFUSED)
            dense, dense_count = _sweep(launch, weigh, int(sums.DENSE_FIELDS), p, plan, offset)
            if shard:
                message, peak = dense.sum(0), int(sums.DENSE_PEAK)
                message[peak] = dense[:, peak].amax(0)
                dense, dense_count = shard.gather(message), count

        slots = batch * config.slots
        programs = row_programs + (ceil_div(slots, _CLOSE_ROWS) if slots <= COUNTING_SORT else 0)
        found = (parts, count, dense, dense_count, p.terms.new_empty(3 * row_programs))
        launch(close.close, programs, p, outputs[0], *found, *place, config, **_UNFUSED)


def _sweep(
    launch: Launcher, kernel: Any, fields: int, p: Problem, plan: Plan, offset: int
) -> tuple[Tensor, int]:
    shape = plan.tile(kernel.__name__)
    count = plan.parts(shape, fields)
    parts = p.terms.new_empty((count, fields, plan.batch))
    programs = count * ceil_div(plan.batch, shape.rows)
    launch(kernel, programs, p, parts, count, plan.batch, plan.classes, offset, plan.config, shape)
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
        with on(grad.device):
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
    slots, order = batch * config.slots, None
    if (means or dof) and slots > COUNTING_SORT:
        order = p.index[_HEAD : _HEAD + slots].argsort(stable=True)
    launch = Launcher((*p[:-1], grad, *gradients, order), grad.device, config)
    if g.peak is not None:
        launch(find_peak, 1, p, g, batch, config)

    across = ceil_div(config.pitch, product.columns)
    feature_programs = splits * ceil_div(batch, product.rows) * across
    for first in range(0, classes, chunk):
        width = round_up(min(chunk, classes - first), GRAIN)
        where = (p, g, first // GRAIN, width // GRAIN)
        programs = row_blocks * ceil_div(width, shape.columns)
        launch(tile, programs, *where, batch, classes, offset, config, shape)
        programs = feature_programs + ceil_div(width, product.rows) * (across if means else dof)
        launch(products, programs, *where, splits, row_blocks, batch, classes, config, product)

    across = ceil_div(config.dim, int(finish.COLUMNS)) if means else dof
    programs = ceil_div(batch, config.whole_rows) * features
    programs += ceil_div(slots, int(finish.SLOTS)) * across
    sizes = (splits, batch, classes, offset)
    launch(finish.finish, programs, p, g, order, *sizes, config, num_warps=8, maxnreg=128)


def _describe(
    inputs: Inputs, saved: list[Tensor], spec: Spec, shard: Shard | None
) -> tuple[Problem, Plan]:
    features, classes = inputs.features, inputs.means.shape[0]
    config = configure(inputs, spec, shard is not None)
    reals = numbers(spec, shard.total if shard else classes, inputs.dof.dtype == torch.float64)
    *state, kept = saved
    p = Problem._make((*inputs, *state, kept if kept.numel() else None, reals))
    return p, Plan(config, features.shape[0], classes, spec.workspace, chip_of(features.device))
