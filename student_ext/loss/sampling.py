"""Sampled classes: a batch's own, and one of each run of the others, which stands for that run.

No shape depends on the labels' values, so nothing waits on a GPU, and no step is O(K).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from student_ext.loss import checks
from student_ext.loss.targets import Target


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


def key(seed: Tensor, counted: Tensor) -> Tensor:
    """What a draw follows from. Both are stored, so a resumed run draws the same."""
    return _hash(_hash(seed) + counted)


def _hash(x: Tensor) -> Tensor:
    """32 well-mixed bits. A torch.Generator's state would live on the host, outside a graph."""
    for _ in range(3):
        x = x & 0xFFFFFFFF
        x = (x ^ (x >> 16)) * 0x45D9F3B
    return (x >> 8) & 0xFFFFFFFF
