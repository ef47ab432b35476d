"""Sampled classes: a batch's own, and one of each run of the others, which stands for that run.

No shape depends on the labels' values, so nothing waits on a GPU, and no step is O(K).
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from student_ext.loss import checks, precision
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.targets import Target


def sample(
    classes: Classes, target: Target, options: Options, seed: Tensor
) -> tuple[Tensor | None, Classes, Target, Options]:
    """The classes that a training step scores, or None for all; then the step's view of the rest.
    `gather` has yet to pick their means and dof."""
    if options.negatives is None:
        return None, classes, target, options
    others = {
        f"form={options.form!r}": options.form != "tempered",
        "label_smoothing": options.label_smoothing > 0,
        "a regularizer": options.regularizer is not None,
        "a dense target; pass labels or a MixedTarget": target.labels is None,
    }
    for name, present in others.items():
        if present:  # a sample estimates the tempered form's two sums, and no other
            raise ValueError(f"negatives does not work with {name}")
    assert target.labels is not None and classes.prior is not None
    if (count := max(options.negatives, target.labels.numel() + 1)) >= classes.total:
        return None, classes, target, options
    # Both the seed and the number of labels so far are stored, so a resumed run draws the same.
    key = _hash(_hash(seed) + classes.prior[-1])
    chosen, stands_for, target = draw(target, classes.total, count, options.ignore_index, key)
    prior = stands_for * classes.shares(precision.accumulator(classes.means), chosen)
    weight = None if classes.weight is None else classes.weight[chosen]
    classes = classes._replace(weight=weight, prior=prior)
    return chosen, classes, target, dataclasses.replace(options, ignore_index=-1)


def gather(classes: Classes, index: Tensor | None, sparse: bool) -> Classes:
    """`classes` with these rows of the means and dof, or all."""
    if index is None and not sparse:
        return classes
    index = torch.arange(len(classes.dof), device=classes.dof.device) if index is None else index
    means = F.embedding(index, classes.means, sparse=sparse)
    return classes._replace(means=means, dof=classes.dof.gather(0, index, sparse_grad=sparse))


def draw(
    target: Target, total: int, count: int, ignore_index: int, key: Tensor
) -> tuple[Tensor, Tensor, Target]:
    """`count` distinct classes in order, how many classes each stands for, and the target among
    them, with -1 for ignored. `count` lies between the number of labels and `total`."""
    assert target.labels is not None
    labels = checks.checked_labels(target.labels, total, ignore_index)
    ignored = labels == ignore_index
    own = labels.masked_fill(ignored, total).flatten().sort().values
    own = own.masked_fill(own.diff(prepend=own.new_full((1,), -1)) == 0, total).sort().values
    present = (own < total).sum()  # these come first in `own`, and take the first places

    place = torch.arange(count, device=own.device)
    run, others, runs = (place - present).clamp(min=0), total - present, count - present
    first = run * others // runs
    length = (run + 1) * others // runs - first
    rank = first + _hash(_hash(run) + key) % length  # among the classes that the batch lacks
    before = torch.where(own < total, own - place[: own.shape[0]], total)
    drawn = rank + torch.searchsorted(before, rank, right=True)

    is_own = place < present
    classes, order = torch.where(is_own, F.pad(own, (0, count - own.shape[0])), drawn).sort()
    columns = torch.searchsorted(classes, labels.contiguous()).masked_fill(ignored, -1)
    return classes, length.masked_fill(is_own, 1)[order], Target(columns, target.weights)


def _hash(x: Tensor) -> Tensor:
    """32 well-mixed bits. A torch.Generator's state would live on the host, outside a graph."""
    for _ in range(3):
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> 16)) * 0x45D9F3B
    return (x >> 8) & 0xFFFFFFFF
