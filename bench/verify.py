"""Compares a Student contender with the eager reference, at its full size, before it is timed."""

import torch
from torch import Tensor

from bench.contenders import Entry, Target
from bench.problem import Problem
from student_ext import MixedTarget, bases
from student_ext.loss import eager, targets
from student_ext.loss.classes import Classes

_ELEMENTS = 1 << 21  # of the reference's [rows, K] tensors


def error(problem: Problem, entry: Entry) -> float:
    """The largest relative error, in norm, of the loss and the gradients.

    The reference can afford only some rows of a large batch. A full pass gives those rows'
    gradient; a pass that ignores the other rows gives the loss and the classes' gradients.
    """
    batch, classes, _ = problem.shape
    count = min(batch, max(4, _ELEMENTS // classes))
    rows = torch.linspace(0, batch - 1, count, device=problem.labels.device).round().long()
    loss, features, *per_class = _reference(problem, entry, rows)

    got = _run(problem, entry, entry.target)
    pairs = [(got[1][rows].double() * (batch / count), features)]
    some = entry.target if count == batch else _only(entry.target, rows)
    if some is not None:
        got = _run(problem, entry, some)
        pairs += zip([got[0], *got[2:]], [loss, *per_class], strict=True)
    errors = torch.stack([((a - b).norm() / b.norm()).double() for a, b in pairs])
    return errors.nan_to_num(torch.inf).max().item()


def _run(problem: Problem, entry: Entry, target: Target) -> list[Tensor]:
    assert entry.head is not None
    torch.manual_seed(1)
    found = entry.run(target), problem.features.grad, problem.means.grad, problem.raw_dof.grad
    return [value for value in found if isinstance(value, Tensor)]


def _only(target: Target, rows: Tensor) -> Target | None:
    if isinstance(target, Tensor) and target.is_floating_point():
        return None  # a dense target cannot ignore a row
    labels = target.labels if isinstance(target, MixedTarget) else target
    labels = torch.full_like(labels, -100).index_copy_(0, rows, labels[rows])
    return target._replace(labels=labels) if isinstance(target, MixedTarget) else labels


def _reference(problem: Problem, entry: Entry, rows: Tensor) -> list[Tensor]:
    assert entry.head is not None
    total = problem.shape.classes
    torch.manual_seed(1)
    uniforms = bases.JNPL.uniforms(problem.features)[rows]
    # Several float64 copies of very many means would not fit.
    dtype = torch.float64 if problem.means.numel() <= 1 << 27 else torch.float32
    tensors = problem.features[rows], problem.means, problem.raw_dof
    features, means, raw_dof = leaves = [t.detach().to(dtype).requires_grad_() for t in tensors]
    whole = targets.Target.parse(entry.target, problem.features, total)
    target = targets.Target._make(None if part is None else part[rows] for part in whole)
    classes = Classes(means, raw_dof, raw=True, weight=None, total=total, tally=entry.head.tally)
    loss = eager.student_loss(features, classes, target, entry.head.options, uniforms)
    return [loss.detach(), *torch.autograd.grad(loss, leaves)]
