"""Each class's rivals: the classes with the nearest means, which a sampled step scores beside it.

A look-alike that is drawn only now and then is pushed away too little, since its share of the
posterior cannot make up for the steps that lack it. Any list of rivals leaves the sampled sum
unbiased, so the search may be rough and its result may be old.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from student_ext.loss import precision

RIVALS = 3  # of each class; five gained no more on the glyphs
LEAST_LEAF = 1024  # so few classes are not worth cutting in two
_SAMPLE = 4096  # how many means decide the direction of a cut


def nearest(queries: Tensor, means: Tensor, leaf: int, room: int) -> Tensor:
    """For each query, RIVALS + 1 rows of `means` with high cosines, the highest first.

    The means are halved along their widest direction until at most `leaf` are left, and a query
    is compared only with the part that it falls into. Tiles take about `room` bytes.
    """
    found = queries.new_empty(len(queries), RIVALS + 1, dtype=torch.int32)
    step = max(1, room // (4 * max(leaf, means.shape[1])))
    parts = [tuple(torch.arange(len(rows), device=rows.device) for rows in (queries, means))]
    while parts:
        asking, among = parts.pop()
        if len(among) <= leaf:
            candidates = _unit(means, among).T
            for rows in asking.split(step):
                best = (_unit(queries, rows) @ candidates).topk(RIVALS + 1).indices
                found[rows] = among[best].int()
        else:
            direction = _widest(_unit(means, among[:: -(-len(among) // _SAMPLE)]))
            along, order = _along(direction, means, among).sort(stable=True)
            half = len(among) // 2
            is_low = _along(direction, queries, asking) < along[half]
            parts += [(asking[is_low], among[order[:half]]), (asking[~is_low], among[order[half:]])]
    return found


def with_rivals(labels: Tensor, rivals: Tensor | None, count: int) -> Tensor:
    """The flattened labels, and below them rows of rivals that fill at most 3/4 of `count`."""
    labels = labels.reshape(1, -1)
    rows = min(RIVALS, 3 * count // (4 * max(labels.numel(), 1)) - 1)
    if rivals is None or rows < 1:
        return labels
    # An ignored label gets some class's rivals. The draw reports a label that is out of range.
    found = rivals.index_select(0, labels[0].clamp(0, len(rivals) - 1))
    return torch.cat([labels, found.T[:rows]])


def _unit(rows: Tensor, which: Tensor) -> Tensor:
    return F.normalize(rows[which].to(precision.accumulator(rows)))


def _along(direction: Tensor, rows: Tensor, which: Tensor) -> Tensor:
    return torch.cat([_unit(rows, part) @ direction for part in which.split(_SAMPLE)])


def _widest(rows: Tensor) -> Tensor:
    """Roughly the first principal axis. Nothing here is random, so a run resumes exactly."""
    rows = rows - rows.mean(0)
    direction = rows[0]
    for _ in range(4):
        direction = F.normalize(rows.T @ (rows @ direction), dim=0)
    return direction
