"""Sampled classes: a batch's own, and one of each run of the others, which stands for that run.

The labels' look-alikes count as the batch's own; see rivals.py.
No shape depends on the labels' values, so nothing waits on a GPU, and no step is O(K).
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from student_ext.loss import checks, precision, tempered
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.targets import Target

IGNORED = -(2**31)  # an ignored label among the drawn classes, where ignore_index could be a place


class Draw(NamedTuple):
    """Take `count` of the `held` classes from `first` on, in a head of `total` classes."""

    count: int  # type: ignore[assignment]  # more than there are labels, and fewer than `held`
    first: int
    held: int
    total: int
    ignore_index: int
    wide: torch.dtype  # of the prior


class Drawn(NamedTuple):
    rows: Tensor  # [count], int64: distinct classes less `first`, the batch's own leading
    prior: Tensor  # [count], wide: each class's pi, times how many classes it stands for
    labels: Tensor  # a held label becomes `first` plus its place in `rows`; others stay as they are


def plan(
    features: Tensor, classes: Classes, first: int, target: Target, options: Options
) -> Draw | None:
    """What a training step draws from the classes held here, or None if it scores them all."""
    if options.negatives is None:
        return None
    others = {
        f"form={options.form!r}": options.form != "tempered",
        "label_smoothing": options.label_smoothing > 0,
        "a regularizer": options.regularizer is not None,
        "a dense target; pass labels or a MixedTarget": target.labels is None,
    }
    for name, present in others.items():
        if present:  # a sample estimates the tempered form's sum, and no other
            raise ValueError(f"negatives does not work with {name}")
    assert target.labels is not None
    held, total = classes.means.shape[0], classes.total
    count = max(-(-options.negatives * held // total), target.labels.numel() + 1)
    wide = precision.accumulator(features, classes.means, classes.dof)
    return Draw(count, first, held, total, options.ignore_index, wide) if count < held else None


def new_key(device: torch.device) -> Tensor:
    """A step's random number. It comes from torch's generator, as dropout's do."""
    return torch.randint(2**32, (), device=device)


def draw(labels: Tensor, key: Tensor, tally: Tensor, draw: Draw) -> Drawn:
    """The reference for the fused backends' `draw`."""
    count, first, held, total, ignore_index, wide = draw
    labels = checks.checked_labels(labels, total, ignore_index)
    ignored = labels == ignore_index
    is_held = ~ignored & (labels >= first) & (labels < first + held)
    local = (labels - first).masked_fill(~is_held, held).contiguous()
    own = local.flatten().sort().values
    own = own.masked_fill(own.diff(prepend=own.new_full((1,), -1)) == 0, held).sort().values
    present = (own < held).sum()  # these come first in `own`, and take the first places

    place = torch.arange(count, device=own.device)
    run, others, runs = (place - present).clamp(min=0), held - present, count - present
    start = run * others // runs
    length = (run + 1) * others // runs - start
    rank = start + _hash(_hash(run) + key) % length  # among the classes that the batch lacks
    before = torch.where(own < held, own - place[: own.shape[0]], held)
    drawn = rank + torch.searchsorted(before, rank, right=True)

    is_own = place < present
    rows = torch.where(is_own, F.pad(own, (0, count - own.shape[0])), drawn)
    prior = length.masked_fill(is_own, 1) * tempered.prior(tally, rows + first)
    labels = torch.where(is_held, first + torch.searchsorted(own, local), labels)
    return Drawn(rows, prior.to(wide), labels.masked_fill(ignored, IGNORED))


def _hash(x: Tensor) -> Tensor:
    """32 well-mixed bits, which every backend can compute alike."""
    for _ in range(3):
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> 16)) * 0x45D9F3B
    return (x >> 8) & 0xFFFFFFFF


def gather(classes: Classes, rows: Tensor, sparse: bool) -> Classes:
    """`classes` with only these rows of the means and dof."""
    take = _SparseRows.apply if sparse else _rows
    means, dof = take(classes.means, classes.dof, rows)
    return classes._replace(means=means, dof=dof)


def _rows(means: Tensor, dof: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    return means.index_select(0, rows), dof.index_select(0, rows)


class _SparseRows(torch.autograd.Function):
    """`_rows` with sparse gradients, in a quarter of the operators that F.embedding would take."""

    @staticmethod
    def forward(ctx: Any, means: Tensor, dof: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        ctx.indices, ctx.shapes = rows[None], (means.shape, dof.shape)
        return _rows(means, dof, rows)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        means, dof = (
            torch.sparse_coo_tensor(ctx.indices, grad, shape, check_invariants=False)
            for grad, shape in zip(grads, ctx.shapes, strict=True)
        )
        return means, dof, None
