"""Samples of no class."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .rows import BLOCK, Rows, head_at_averages

_UNLIKE = 0.4  # on the scale of the score
_UNUSUAL = 3  # median absolute deviations, or two standard ones
_MOST_OFFSET = 10  # beyond it, float32 could not tell directions apart


@torch.no_grad()
def outliers(
    rows: Rows, labels: Tensor, num_classes: int, neighbours: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return which samples belong to no class, and a score for each.

    A score of 1 is as near to a class as usual, and 0 is as far as two random samples are apart.
    Strays of one kind are near each other, so the distance is to the nearest class's average. Those
    on a wide class's fringe are far from it too, but have neighbours that lead back to it.
    """
    # An encoder's origin matters: it puts unrelated things at right angles.
    offset = torch.from_numpy(rows.centre / rows.scale).clamp(-_MOST_OFFSET, _MOST_OFFSET)
    offset = offset.float().to(rows.device)

    def features(block: Tensor) -> Tensor:
        return F.pad(rows(block) + offset, (0, max(0, 16 - rows.width)))

    head = head_at_averages(features, labels, num_classes)
    found = [
        head.center_distance(x, head.topk(x)[1][:, 0]) / head.options.scale
        for x in map(features, rows.blocks())
    ]
    direct, shortest = torch.cat(found), []
    for block in rows.blocks():
        x, others = features(block), torch.from_numpy(neighbours)[block]
        others = torch.where(others < 0, block[:, None], others)
        links = torch.stack([1 - F.cosine_similarity(x, features(each)) for each in others.T], 1)
        # A way through a neighbour is as long as its longer leg.
        shortest.append(links.maximum(direct[others]).quantile(0.5, 1).minimum(direct[block]))
    distance = torch.cat(shortest).cpu().numpy()
    probe = features(torch.randperm(len(rows))[:BLOCK])
    unrelated = 1 - float(F.cosine_similarity(probe, probe.roll(1, 0)).median())
    usual = np.median(distance)
    score = 1 - ((distance - usual) / max(unrelated - usual, 1e-6)).clip(0, 1)
    unusual = distance - usual > _UNUSUAL * np.median(np.abs(distance - usual))
    # An odd sample among others of its label is a rare kind of that class.
    given = labels.numpy()
    backed = ((given[neighbours] == given[:, None]) & (neighbours >= 0)).mean(1) > 0.5
    return (score < _UNLIKE) & unusual & ~(backed & (given >= 0)), score
