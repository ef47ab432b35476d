"""The Triton backend: the order of a step's launches, on each of three routes.

route     forward, between `prepare` and `close`    backward, before `finish`
flash     flash_rows                                flash_classes
stored    find_references, store_pushes             each chunk: sum_columns, products
general   sweep, [settle, weigh]                    each chunk: tile, products

The first two are for a loss with one sum a row, and math/pushes.py has their algebra.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from student_ext.backends import interface
from student_ext.backends.interface import Inputs, Needs, Shard, Spec, outlines
from student_ext.loss.checks import checked_labels
from student_ext.loss.logits import Best
from student_ext.triton_kernels import arguments
from student_ext.triton_kernels.backward.chunks import chunked
from student_ext.triton_kernels.backward.columns import sum_columns
from student_ext.triton_kernels.backward.finish import finish
from student_ext.triton_kernels.backward.flash import flash_classes
from student_ext.triton_kernels.backward.products import products
from student_ext.triton_kernels.backward.tile import find_largest, tile
from student_ext.triton_kernels.forward.best import MOST_BEST, find_best
from student_ext.triton_kernels.forward.close import close, settle, summarise
from student_ext.triton_kernels.forward.flash import flash_rows
from student_ext.triton_kernels.forward.prepare import prepare
from student_ext.triton_kernels.forward.store import find_references, store_again, store_pushes
from student_ext.triton_kernels.forward.sweep import sweep
from student_ext.triton_kernels.forward.weigh import merged, weigh
from student_ext.triton_kernels.launch import on_device
from student_ext.triton_kernels.plan import Plan, planned
from student_ext.triton_kernels.problem import Gradients, Problem
from student_ext.triton_kernels.sparse.adam import adam as adam
from student_ext.triton_kernels.sparse.draw import draw as draw
from student_ext.triton_kernels.support import why_missing as why_missing


def allocate(inputs: Inputs, spec: Spec) -> list[Tensor]:
    return Plan(outlines(inputs), spec, None).allocate(inputs.dof)


def forward(inputs: Inputs, spec: Spec, shard: Shard | None) -> list[Tensor]:
    plan = _plan(inputs, spec, shard)
    loss, *saved = outputs = plan.allocate(inputs.dof)
    if not plan.batch:
        return [output.zero_() for output in outputs]
    if inputs.labels is not None and inputs.labels.is_cpu:
        checked_labels(inputs.labels, plan.total, spec.ignore_index)

    p, dense = _problem(plan, inputs, saved), None
    with on_device(plan.device):
        prepare(plan, p, inputs)
        if plan.route == "flash":
            parts = flash_rows(plan, p)
        elif plan.route == "stored":
            find_references(plan, p)
            parts = store_pushes(plan, p)
        else:
            parts = sweep(plan, p)
        if shard:
            parts = shard.gather(summarise(plan, p, parts))
        if plan.weighs:
            settle(plan, p, parts)
            dense = shard.gather(merged(weigh(plan, p))) if shard else weigh(plan, p)
        close(plan, p, loss, parts, dense)
    return outputs


def backward(
    grad: Tensor, inputs: Inputs, saved: list[Tensor], spec: Spec, needs: Needs, shard: Shard | None
) -> interface.Gradients:
    plan = _plan(inputs, spec, shard, tuple(needs), arguments.alignments((grad, *saved)))
    wanted = [(shape, (dtype,)) for shape, dtype in plan.buffers.values()]
    arguments.require(plan.buffers, outlines((grad, *saved)), wanted, plan.device)
    like = torch.empty_like if plan.batch else torch.zeros_like
    features, means, dof = (like(inputs[:3][i]) if needs[i] else None for i in range(3))
    if not plan.batch:
        return features, means, dof

    p, g = _problem(plan, inputs, saved), Gradients(grad, features, means, dof)
    with on_device(plan.device):
        g = _flash(plan, p, g) if plan.route == "flash" else _in_chunks(plan, p, g)
        finish(plan, p, g)
    return features, means, dof


def _flash(plan: Plan, p: Problem, g: Gradients) -> Gradients:
    if p.kept is None:
        raise ValueError("the forward pass was told that no backward pass would follow")
    if g.means is not None or g.dof is not None:
        flash_classes(plan, p, g)
    return g._replace(feature_sums=p.kept)


def _in_chunks(plan: Plan, p: Problem, g: Gradients) -> Gradients:
    g, chunks = chunked(plan, p, g)
    if plan.spec.half and not plan.spec.reduction:
        g = g._replace(largest=find_largest(plan, p, g))
    for chunk in chunks:
        if plan.route == "general":
            tile(plan, p, g, chunk)
        else:
            if p.kept is None:
                store_again(plan, p, g.tile, chunk)
            if g.column_sums is not None:
                sum_columns(plan, p, g, chunk)
        products(plan, p, g, chunk)
    return g


def best(inputs: Inputs, spec: Spec, temperature: Tensor, k: int) -> Best | None:
    if k > MOST_BEST or inputs.features.shape[0] == 0:
        return None
    plan = _plan(inputs, spec, None, k, temperature.dtype)
    p = _problem(plan, inputs, plan.allocate(inputs.dof)[1:])
    with on_device(plan.device):
        prepare(plan, p, inputs, temperature)
        return Best(*find_best(plan, p, k))


def _plan(inputs: Inputs, spec: Spec, shard: Shard | None, *choices: Hashable) -> Plan:
    place, aligned = shard and shard[:2], arguments.alignments(inputs)
    return planned(outlines(inputs), spec, place, aligned, *choices)


def _problem(plan: Plan, inputs: Inputs, saved: list[Tensor]) -> Problem:
    record, *others, kept = saved
    buffers = (record.view(plan.wide), *others, kept if plan.kept else None)
    dense = inputs.weights if inputs.labels is None else None
    return Problem(*inputs[:3], dense, inputs.uniforms, plan.numbers, *buffers)
