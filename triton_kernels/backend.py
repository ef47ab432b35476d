"""The Triton backend: a step's tensors, on their way through the launches that plan.py lists.

forward   prepare;  sweep;  [settle;  weigh];  close
backward  each chunk: tile, products;  finish
"""

from typing import Any

import torch
from torch import Tensor

from student_ext.backends.interface import (
    INTEGERS,
    Gradients,
    Inputs,
    Needs,
    Shard,
    Spec,
    outlines,
)
from student_ext.loss.checks import checked_labels
from student_ext.triton_kernels import sums
from student_ext.triton_kernels.plan import Plan, planned
from student_ext.triton_kernels.signature import HEAD, numbers, sign
from student_ext.triton_kernels.sparse.adam import adam as adam
from student_ext.triton_kernels.sparse.draw import draw as draw
from student_ext.triton_kernels.support import why_missing as why_missing

MOST_BEST = 16


def allocate(inputs: Inputs, spec: Spec) -> list[Tensor]:
    """The loss, and the arena of Problem's buffers."""
    dof, signature = inputs.dof, sign(inputs, spec[:INTEGERS], spec.smoothing > 0)
    loss = dof.new_empty(() if spec.reduction else signature.batch)
    return [loss, dof.new_empty(signature.state().size, dtype=torch.uint8)]


def forward(inputs: Inputs, spec: Spec, shard: Shard | None) -> list[Tensor]:
    plan, dof = _plan(outlines(inputs), spec, shard), inputs.dof
    loss = dof.new_empty(() if spec.reduction else plan.batch)
    state = dof.new_empty(plan.state.size, dtype=torch.uint8)
    if not plan.batch:
        return [loss.zero_(), state.zero_()]
    features, means, dof, labels, weights, class_weight, uniforms, prior, tally = inputs
    target = None
    if labels is None:
        target, weights = weights, None
    elif labels.is_cpu:
        checked_labels(labels, plan.total, spec.ignore_index)
    tensors = (features, means, dof, target, uniforms)
    starts, stream, p = plan.forward.begin((tensors, state, numbers(spec, plan.total, plan.double)))
    launches = iter(starts)

    next(launches)(stream, p, labels, weights, class_weight, prior, tally, None)  # prepare
    parts, count = loss, plan.parts
    if count:
        parts = loss.new_empty(plan.part_size * count)
        next(launches)(stream, p, parts)  # sweep
    if shard:
        message = loss.new_zeros(plan.message_shape)
        next(launches)(stream, p, message, parts, count)  # summarise
        parts = shard.gather(message)
        count = len(parts)

    dense, dense_count = None, plan.dense_parts
    if dense_count:
        next(launches)(stream, p, parts, count)  # settle
        dense = loss.new_empty(dense_count, int(sums.DENSE_FIELDS), plan.batch)
        next(launches)(stream, p, dense)  # weigh
        if shard:
            message, largest = dense.sum(0), int(sums.LARGEST)
            message[largest] = dense[:, largest].amax(0)
            dense, dense_count = shard.gather(message), count
    next(launches)(stream, p, loss, parts, count, dense, dense_count)  # close
    return [loss, state]


def backward(
    grad: Tensor,
    inputs: Inputs,
    saved: list[Tensor],
    spec: Spec,
    needs: Needs,
    shard: Shard | None,
) -> Gradients:
    plan, (state,) = _plan(outlines(inputs), spec, shard), saved
    features, means, dof, labels, weights, _, uniforms, _, _ = inputs
    make = torch.empty_like if plan.batch else torch.zeros_like
    gradients = (
        make(features) if needs[0] else None,
        make(means) if needs[1] else None,
        make(dof) if needs[2] else None,
    )
    if not plan.batch:
        return gradients
    (work, scratch, sorts), by_class = plan.backward(*needs, outlines((grad, state))), None
    if sorts:
        index: Any = plan.state.views(state)[1]
        by_class = index[HEAD : HEAD + plan.slots].argsort(stable=True)
    tensors = (features, means, dof, weights if labels is None else None, uniforms)
    p = (tensors, state, numbers(spec, plan.total, plan.double))
    g = ((grad, *gradients, by_class), state.new_empty(scratch), ())
    starts, stream, groups = work.begin(p, g)
    for start in starts:
        start(stream, groups)
    return gradients


def best(
    inputs: Inputs, spec: Spec, temperature: Tensor, k: int
) -> tuple[Tensor, Tensor, Tensor] | None:
    features, means, dof, labels, weights, _, _, prior, tally = inputs
    if k > MOST_BEST or features.shape[0] == 0:
        return None
    plan, places = _plan(outlines(inputs), spec, None), max(1 << (k - 1).bit_length(), 2)
    (work, count), state = plan.best(places), dof.new_empty(plan.state.size, dtype=torch.uint8)
    z, logs = dof.new_empty(plan.batch, count * places), dof.new_empty(plan.batch, count)
    classes = torch.empty_like(z, dtype=torch.int64)
    given = ((features, means, dof, None, None), state, numbers(spec, plan.total, plan.double))
    (prepare, sweep), stream, p = work.begin(given)
    prepare(stream, p, labels, weights, None, prior, tally, temperature)
    sweep(stream, p, (z, classes, logs))
    z, chosen = z.topk(k)
    return z, classes.gather(1, chosen), logs.logsumexp(1)


def _plan(seen: tuple[Any, ...], spec: Spec, shard: Shard | None) -> Plan:
    return planned(seen, spec[:INTEGERS], spec.smoothing > 0, shard and shard[:2])
