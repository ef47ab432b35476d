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
from student_ext.triton_kernels.launch import Group, Launcher, on
from student_ext.triton_kernels.plan import Plan, Sweep, chip_of, planned
from student_ext.triton_kernels.prepare import prepare
from student_ext.triton_kernels.products import products
from student_ext.triton_kernels.signature import HEAD, Signature, numbers, sign
from student_ext.triton_kernels.slots import sum_runs
from student_ext.triton_kernels.support import why_missing as why_missing
from student_ext.triton_kernels.sweep import sweep, weigh
from student_ext.triton_kernels.tile import find_largest, tile

MOST_BEST = 16
Place = tuple[int, int, int]  # B, the K held here, and the first of those


def _state_size(signature: tuple[Any, ...]) -> int:
    return Signature._make(signature).state().size


_known_state_size = functools.lru_cache(256)(_state_size)


def allocate(inputs: Inputs, spec: Spec) -> list[Tensor]:
    """The loss, and the arena of Problem's buffers."""
    dof, signature = inputs.dof, sign(inputs, spec)
    size = _known_state_size if type(inputs.features) is Tensor else _state_size  # or symbolic
    loss = dof.new_empty(() if spec.reduction else signature[0])
    return [loss, dof.new_empty(size(signature), dtype=torch.uint8)]


def forward(inputs: Inputs, outputs: list[Tensor], spec: Spec, shard: Shard | None) -> None:
    loss, state = outputs
    if inputs.features.shape[0] == 0:
        loss.zero_()
        state.zero_()
        return
    p, plan, place = _describe(inputs, state, spec, shard)
    config, rows = plan.config, plan.row_programs
    if inputs.labels is not None and inputs.labels.is_cpu:
        checked_labels(inputs.labels, plan.total, spec.ignore_index)

    with on(plan.device):
        launch = _prepare(p, plan, place, inputs, spec)
        parts, count = loss, 0
        if spec.term != interface.RANK:
            parts, count = _sweep(launch, sweep, plan.first_sweep, plan, place, loss)
        if shard:
            fields = plan.first_sweep.fields + int(close.FOUND) * config.slots
            message = loss.new_zeros((fields, place[0]))
            launch(close.summarise, rows, message, parts, count, *place, config)
            parts = shard.gather(message)
            count = len(parts)

        dense, dense_count = None, 0
        if config.weighs:
            launch(close.settle, rows, parts, count, *place, config)
            dense, dense_count = _sweep(launch, weigh, plan.second_sweep, plan, place, loss)
            if shard:
                dense = dense.view(dense_count, -1, place[0])
                message, largest = dense.sum(0), int(sums.LARGEST)
                message[largest] = dense[:, largest].amax(0)
                dense, dense_count = shard.gather(message), count

        programs = rows + plan.sort_programs
        launch(close.close, programs, loss, parts, count, dense, dense_count, *place, config)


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
    p, plan, place = _describe(inputs, saved[0], spec, shard)
    config, work, by_class = plan.config, plan.backward(*needs, tally is not None), None
    if work.run_programs:
        index: Any = plan.state.views(saved[0])[1]
        by_class = index[HEAD : HEAD + plan.slots].argsort(stable=True)
    scratch = saved[0].new_empty(work.scratch.size)
    g = (problem.Gradients, (grad, *gradients, tally, by_class), scratch, work.scratch, ())

    with on(plan.device):
        launch = Launcher(work.kernels, plan.device, None, p, g)
        if config.half and config.reduction == "none":
            launch(find_largest, 1, place[0], config)
        sizes = (work.splits, work.row_blocks, place[0], place[1])
        for first, width, tile_programs, product_programs in work.chunks:
            launch(tile, tile_programs, first, width, *place, config, work.tile)
            launch(products, product_programs, first, width, *sizes, config, work.product)
        if work.run_programs:
            launch(sum_runs, work.run_programs, *place, config, num_warps=8)
        launch(finish, work.finish_programs, work.splits, *place, config, num_warps=8, maxnreg=128)
    return gradients


def best(
    inputs: Inputs, spec: Spec, temperature: Tensor, k: int
) -> tuple[Tensor, Tensor, Tensor] | None:
    if k > MOST_BEST or inputs.features.shape[0] == 0:
        return None
    p, plan, place = _describe(inputs, allocate(inputs, spec)[1], spec, None)
    batch, places = place[0], max(1 << (k - 1).bit_length(), 2)
    shape, count, _, programs = plan.sweep("best", 3 * places + 1)
    z, logs = inputs.dof.new_empty(batch, count * places), inputs.dof.new_empty(batch, count)
    classes = torch.empty_like(z, dtype=torch.int64)
    with on(plan.device):
        launch = _prepare(p, plan, place, inputs, spec, temperature, (places, shape))
        sizes = (count, batch, place[1], places)
        launch(sweep_for_best, programs, (z, classes, logs), *sizes, plan.config, shape)
    z, chosen = z.topk(k)
    return z, classes.gather(1, chosen), logs.logsumexp(1)


def _describe(
    inputs: Inputs, state: Tensor, spec: Spec, shard: Shard | None
) -> tuple[Group, Plan, Place]:
    features, means, dof, labels, weights, _, uniforms, _ = inputs
    plan = planned(sign(inputs, spec), chip_of(features.device), shard and shard.total)
    tensors = (features, means, dof, weights if labels is None else None, uniforms)
    p = (problem.Problem, tensors, state, plan.state, (numbers(spec, plan.total, plan.double),))
    return p, plan, (plan.batch, plan.classes, shard.offset if shard else 0)


def _prepare(
    p: Group,
    plan: Plan,
    place: Place,
    inputs: Inputs,
    spec: Spec,
    temperature: Tensor | None = None,
    choices: tuple[Any, ...] = (),
) -> Launcher:
    """Starts a forward pass."""
    _, _, _, labels, weights, class_weight, _, prior = inputs
    choices += (class_weight is None, prior is None or prior.dtype)
    launch = Launcher(plan.kernels, plan.device, choices, p)
    vectors = (labels, None if labels is None else weights, class_weight, prior, temperature)
    given = (*vectors, *place, plan.total, spec.ignore_index, plan.config)
    # Without `debug` Triton drops the label's assert; with that alone, it adds asserts of its own.
    launch(prepare, plan.prepare_programs, *given, debug=True, sanitize_overflow=False)
    return launch


def _sweep(
    launch: Launcher, kernel: Any, work: Sweep, plan: Plan, place: Place, like: Tensor
) -> tuple[Tensor, int]:
    shape, count, fields, programs = work
    parts = like.new_empty(count * fields * place[0])
    launch(kernel, programs, parts, count, *place, plan.config, shape)
    return parts, count
