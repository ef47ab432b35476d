"""Each sample's nearest others, in about linear time, and the near-duplicates among them."""

from __future__ import annotations

import math

import numpy as np
import torch
import torch.nn.functional as F

from .rows import Rows

NEIGHBOURS = 8
_EXACT = 8192  # up to here, every pair is compared; no larger set of candidates ever is
_CELL = 512  # samples
_OVERLAP = 4  # the cells in which a sample is a candidate
_QUERIES = 128  # at a time
_NEAR = 0.075  # of the usual squared distance to the last neighbour
_ROUNDING = 1e-8  # of a typical row's squared length


def nearest(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Squared distances [N, NEIGHBOURS], rising, and whose they are; inf and -1 for none.

    Random landmarks cut large data into overlapping cells, and a sample is compared within its own.
    """
    count = len(rows)
    distances = torch.full((count, NEIGHBOURS), torch.inf)
    others = torch.full((count, NEIGHBOURS), -1)
    landmarks = F.normalize(rows.sample(1 if count <= _EXACT else count // _CELL).unique(dim=0))
    overlap = min(_OVERLAP, len(landmarks))
    found = [(rows(block) @ landmarks.T).topk(overlap) for block in rows.blocks()]
    height, cell = (torch.cat(part).cpu().flatten() for part in zip(*found, strict=True))
    # A crowded cell is cut by the height along its landmark, which near-duplicates share.
    order = height.argsort()
    order = order[cell[order].argsort(stable=True)]
    for whole in order.split(cell.unique(return_counts=True)[1].tolist()):
        for entries in whole.tensor_split(math.ceil(len(whole) / _EXACT)):
            members, k = entries // overlap, min(NEIGHBOURS, len(entries) - 1)
            x = rows(members)
            squares = x.square().sum(1)
            for own in (entries % overlap == 0).nonzero()[:, 0].split(_QUERIES):
                far = torch.addmm(squares, x[own], x.T, alpha=-2)
                far[torch.arange(len(own)), own] = torch.inf
                best = far.topk(k, largest=False)[1]
                # The product's rounding would hide how close the closest are.
                distances[members[own], :k] = (x[best] - x[own, None]).square().sum(2).cpu()
                others[members[own], :k] = members[best.cpu()]
    distances, order = distances.sort()
    return distances.numpy(), others.gather(1, order).numpy()


def duplicate_groups(
    distances: np.ndarray, others: np.ndarray, labels: np.ndarray, width: int
) -> np.ndarray:
    """Each sample's group of near-duplicates, or -1. Those with conflicting labels come first."""
    reach = np.full(len(labels), _ROUNDING * width)
    middle, last = np.median(distances[:, [NEIGHBOURS // 2 - 1, -1]], axis=0)
    if 0 < last < np.inf:
        # On a surface of few dimensions, samples come close by chance. Half the neighbours lie
        # within `middle`, so about 8 / 2^12 of a sample's lie within the second bound.
        share = min(_NEAR, (middle / last) ** 12)
        # A class whose samples all look alike is no group of copies.
        usual = np.minimum(last, _class_medians(distances[:, -1], labels))
        reach = np.maximum(reach, share * usual)
    a, column = np.nonzero(distances <= np.minimum(reach[:, None], reach[others]))
    b, root = others[a, column], np.arange(len(labels))
    while (root[a] != root[b]).any():
        np.minimum.at(root, np.maximum(root[a], root[b]), np.minimum(root[a], root[b]))
        while (root != root[root]).any():
            root = root[root]
    members = np.union1d(a, b)
    roots, group = np.unique(root[members], return_inverse=True)
    known = labels[members] >= 0
    pairs = np.unique(np.stack([group[known], labels[members][known]]), axis=1)
    agreeing = np.bincount(pairs[0], minlength=len(roots)) < 2
    groups = np.full(len(labels), -1)
    groups[members] = np.argsort(np.argsort(agreeing, kind="stable"))[group]
    return groups


def _class_medians(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each sample, the median of `values` over its class."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    ranked = values[np.lexsort((values, classes))]
    return ranked[np.cumsum(sizes) - (sizes + 1) // 2][classes]
