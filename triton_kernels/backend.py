"""The Triton backend: the order of its launches. docs/triton.md explains them.

forward   prepare;  sweep;  [settle;  weigh];  close
backward  each chunk: tile, products;  finish
"""

import functools
from typing import Any

import torch
from torch import Tensor

from student_ext.backends import interface
from student_ext.backends.interface import Gradients, Inputs, Needs, Shard, Spec
from student_ext.loss.checks import checked_labels
from student_ext.triton_kernels import close, problem, sums
from student_ext.triton_kernels.best import best as sweep_for_best
from student_ext.triton_kernels.finish import finish
from student_ext.triton_kernels.launch import Launcher, on
from student_ext.triton_kernels.plan import Plan, Sweep, chip_of, planned
from student_ext.triton_kernels.prepare import prepare
from student_ext.triton_kernels.problem import Problem
from student_ext.triton_kernels.products import products
from student_ext.triton_kernels.signature import HEAD, buffers, numbers, sign
from student_ext.triton_kernels.slots import sum_runs
from student_ext.triton_kernels.support import why_missing as why_missing
from student_ext.triton_kernels.sweep import sweep, weigh
from student_ext.triton_kernels.tile import find_largest, tile

MOST_BEST = 16
# Without `debug` Triton drops the label's assert; with that alone, it adds asserts of its own.
_WITH_ASSERTS = {"debug": True, "sanitize_overflow": False}
_known_buffers = functools.lru_cache(256)(buffers)


def allocate(inputs: Inputs, spec: Spec) -> list[Tensor]:
    features = inputs.features
    shapes = _known_buffers if type(features) is Tensor else buffers  # a fake's may be symbolic
    return [features.new_empty(shape, dtype=dtype) for shape, dtype in shapes(sign(inputs, spec))]


def forward(inputs: Inputs, outputs: list[Tensor], spec: Spec, shard: Shard | None) -> None:
    if inputs.features.shape[0] == 0:
        for output in outputs:
            output.zero_()
        return
    p, plan = _describe(inputs, outputs[1:], spec, shard)
    s, config, rows = plan.signature, plan.config, plan.row_programs
    if inputs.labels is not None and inputs.labels.is_cpu:
        checked_labels(inputs.labels, plan.total, spec.ignore_index)
    place = (s.batch, s.classes, shard.offset if shard else 0)

    with on(s.device):
        launch = _prepare(p, plan, inputs, spec, place, None, outputs[0])
        parts, count = p.terms, 0
        if spec.term != interface.RANK:
            parts, count = _sweep(launch, sweep, plan.first_sweep, p, place, config)
        if shard:
            fields = plan.first_sweep.parts[1] + int(close.FOUND) * config.slots
            message = p.terms.new_zeros((fields, s.batch))
            launch(close.summarise, rows, p, message, parts, count, *place, config)
            parts = shard.gather(message)
            count = len(parts)

        dense, dense_count = None, 0
        if config.weighs:
            launch(close.settle, rows, p, parts, count, *place, config)
            dense, dense_count = _sweep(launch, weigh, plan.second_sweep, p, place, config)
            if shard:
                message, largest = dense.sum(0), int(sums.LARGEST)
                message[largest] = dense[:, largest].amax(0)
                dense, dense_count = shard.gather(message), count

        found = (parts, count, dense, dense_count, p.terms.new_empty(3 * rows))
        launch(close.close, rows + plan.sort_programs, p, outputs[0], *found, *place, config)


def backward(
    grad: Tensor,
    inputs: Inputs,
    saved: list[Tensor],
    spec: Spec,
    needs: Needs,
    shard: Shard | None,
    tally: Tensor | None,
) -> Gradients:
    empty = inputs.features.shape[0] == 0
    make = torch.zeros_like if empty else torch.empty_like
    gradients = (
        make(inputs.features) if needs[0] else None,
        make(inputs.means) if needs[1] else None,
        make(inputs.dof) if needs[2] else None,
    )
    if empty:
        return gradients
    p, plan = _describe(inputs, saved, spec, shard)
    s, config, work = plan.signature, plan.config, plan.backward(tuple(needs), tally is not None)
    place, new = (s.batch, s.classes, shard.offset if shard else 0), p.terms.new_empty

    with on(s.device):
        g = problem.Gradients(
            grad,
            new(1) if config.half and config.reduction == "none" else None,
            *gradients,
            p.unit_means.new_empty(s.batch * work.width),
            new(work.row_blocks * 2 * work.width) if needs[1] or needs[2] else None,
            new(work.splits * s.batch * config.pitch) if needs[0] else None,
            p.index[HEAD : HEAD + plan.slots].argsort(stable=True) if work.runs else None,
            new(work.runs * (s.dim + 1)) if work.runs else None,
            tally,
        )
        launch = Launcher((*p[:-1], grad, *gradients, g.runs, tally), s.device, config)
        if g.largest is not None:
            launch(find_largest, 1, p, g, s.batch, config)
        sizes = (work.splits, work.row_blocks, s.batch, s.classes)
        for chunk in work.chunks:
            launch(tile, chunk.tile_programs, p, g, *chunk.place, *place, config, work.tile)
            launch(
                products, chunk.product_programs, p, g, *chunk.place, *sizes, config, work.product
            )
        if work.runs:
            launch(sum_runs, work.run_programs, p, g, *place, config, num_warps=8)
        sizes = (work.splits, *place)
        launch(finish, work.finish_programs, p, g, *sizes, config, num_warps=8, maxnreg=128)
    return gradients


def best(
    inputs: Inputs, spec: Spec, temperature: Tensor, k: int
) -> tuple[Tensor, Tensor, Tensor] | None:
    if k > MOST_BEST or inputs.features.shape[0] == 0:
        return None
    p, plan = _describe(inputs, allocate(inputs, spec)[1:], spec, None)
    s, places = plan.signature, max(1 << (k - 1).bit_length(), 2)
    shape, (count, _, _), programs = plan.sweep("best", 3 * places + 1)
    z, logs = p.terms.new_empty(s.batch, count * places), p.terms.new_empty(s.batch, count)
    classes = torch.empty_like(z, dtype=torch.int64)
    with on(s.device):
        launch = _prepare(p, plan, inputs, spec, (s.batch, s.classes, 0), temperature, None, places)
        sizes = (count, s.batch, s.classes, places)
        launch(sweep_for_best, programs, p, (z, classes, logs), *sizes, plan.config, shape)
    z, chosen = z.topk(k)
    return z, classes.gather(1, chosen), logs.logsumexp(1)


def _describe(
    inputs: Inputs, saved: list[Tensor], spec: Spec, shard: Shard | None
) -> tuple[Problem, Plan]:
    signature = sign(inputs, spec)
    plan = planned(signature, chip_of(signature.device), shard.total if shard else None)
    p = (
        *inputs[:3],
        inputs.weights if inputs.labels is None else None,
        inputs.uniforms,
        *saved[:-1],
        saved[-1] if plan.keeps else None,
        numbers(spec, plan.total, signature.wide == torch.float64),
    )
    return Problem._make(p), plan


def _prepare(
    p: Problem,
    plan: Plan,
    inputs: Inputs,
    spec: Spec,
    place: tuple[int, int, int],
    temperature: Tensor | None,
    loss: Tensor | None,
    *choices: int,
) -> Launcher:
    """Starts a forward pass."""
    weights = None if inputs.labels is None else inputs.weights
    vectors = (inputs.labels, weights, inputs.class_weight, inputs.prior, temperature)
    dtypes = [None if vector is None else vector.dtype for vector in vectors]
    launch = Launcher((*p[:-1], loss), plan.signature.device, plan.config, *dtypes, *choices)
    sizes = (*place, plan.total, spec.ignore_index)
    launch(prepare, plan.prepare_programs, p, *vectors, *sizes, plan.config, **_WITH_ASSERTS)
    return launch


def _sweep(
    launch: Launcher, kernel: Any, work: Sweep, p: Problem, place: tuple[int, ...], config: Any
) -> tuple[Tensor, int]:
    parts, count = p.terms.new_empty(work.parts), work.parts[0]
    launch(kernel, work.programs, p, parts, count, *place, config, work.tile)
    return parts, count
