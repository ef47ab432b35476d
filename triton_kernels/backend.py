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
from student_ext.triton_kernels.support import why_missing as why_missing

MOST_BEST = 16


def allocate(inputs: Inputs, spec: Spec) -> list[Tensor]:
    """The loss, and the arena of Problem's buffers."""
    dof, signature = inputs.dof, sign(inputs, spec[:INTEGERS], spec.smoothing > 0)
    loss = dof.new_empty(() if spec.reduction else signature.batch)
    return [loss, dof.new_empty(signature.state().size, dtype=torch.uint8)]


def forward(inputs: Inputs, outputs: list[Tensor], spec: Spec, shard: Shard | None) -> None:
    _forward(_plan(outlines(inputs), spec, shard), inputs, outputs[0], outputs[1], spec, shard)


def step(
    inputs: Inputs, seen: tuple[Any, ...], spec: Spec, shard: Shard | None
) -> tuple[Tensor, Tensor, Plan]:
    """`allocate` and `forward` for inputs whose outlines are `seen`, and their plan."""
    plan, dof = _plan(seen, spec, shard), inputs.dof
    loss = dof.new_empty(() if spec.reduction else plan.batch)
    state = dof.new_empty(plan.state.size, dtype=torch.uint8)
    _forward(plan, inputs, loss, state, spec, shard)
    return loss, state, plan


def _forward(
    plan: Plan, inputs: Inputs, loss: Tensor, state: Tensor, spec: Spec, shard: Shard | None
) -> None:
    if not plan.batch:
        loss.zero_()
        state.zero_()
        return
    features, means, dof, labels, weights, class_weight, uniforms, prior = inputs
    target = None
    if labels is None:
        target, weights = weights, None
    elif labels.is_cpu:
        checked_labels(labels, plan.total, spec.ignore_index)
    tensors = (features, means, dof, target, uniforms)
    starts, stream, p = plan.forward.begin((tensors, state, numbers(spec, plan.total, plan.double)))
    launches = iter(starts)

    next(launches)(stream, p, labels, weights, class_weight, prior, None)  # prepare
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


def backward(
    grad: Tensor,
    inputs: Inputs,
    saved: list[Tensor],
    spec: Spec,
    needs: Needs,
    shard: Shard | None,
    tally: Tensor | None,
    plan: Plan | None = None,
) -> Gradients:
    """`plan` is that of `step`, from a caller who has seen that the outlines are unchanged."""
    plan, (state,) = plan or _plan(outlines(inputs), spec, shard), saved
    features, means, dof, labels, weights, _, uniforms, _ = inputs
    make = torch.empty_like if plan.batch else torch.zeros_like
    gradients = (
        make(features) if needs[0] else None,
        make(means) if needs[1] else None,
        make(dof) if needs[2] else None,
    )
    if not plan.batch:
        return gradients
    (work, scratch, sorts), by_class = plan.backward(*needs, outlines((grad, state, tally))), None
    if sorts:
        index: Any = plan.state.views(state)[1]
        by_class = index[HEAD : HEAD + plan.slots].argsort(stable=True)
    tensors = (features, means, dof, weights if labels is None else None, uniforms)
    p = (tensors, state, numbers(spec, plan.total, plan.double))
    g = ((grad, *gradients, tally, by_class), state.new_empty(scratch), ())
    starts, stream, groups = work.begin(p, g)
    for start in starts:
        start(stream, groups)
    return gradients


def best(
    inputs: Inputs, spec: Spec, temperature: Tensor, k: int
) -> tuple[Tensor, Tensor, Tensor] | None:
    features, means, dof, labels, weights, _, _, prior = inputs
    if k > MOST_BEST or features.shape[0] == 0:
        return None
    plan, places = _plan(outlines(inputs), spec, None), max(1 << (k - 1).bit_length(), 2)
    (work, count), state = plan.best(places), dof.new_empty(plan.state.size, dtype=torch.uint8)
    z, logs = dof.new_empty(plan.batch, count * places), dof.new_empty(plan.batch, count)
    classes = torch.empty_like(z, dtype=torch.int64)
    given = ((features, means, dof, None, None), state, numbers(spec, plan.total, plan.double))
    (prepare, sweep), stream, p = work.begin(given)
    prepare(stream, p, labels, weights, None, prior, temperature)
    sweep(stream, p, (z, classes, logs))
    z, chosen = z.topk(k)
    return z, classes.gather(1, chosen), logs.logsumexp(1)


def _plan(seen: tuple[Any, ...], spec: Spec, shard: Shard | None) -> Plan:
    return planned(seen, spec[:INTEGERS], spec.smoothing > 0, shard and shard[:2])
