"""Each sample's nearest others, in about linear time."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .rows import Rows

NEIGHBOURS = 8
_EXACT = 8192  # up to here, every pair is compared; no larger set of candidates ever is
_CELL = 512  # samples
_OVERLAP = 4  # the cells in which a sample is a candidate
_QUERIES = 128  # at a time


class Neighbours(NamedTuple):
    distances: np.ndarray  # [N, NEIGHBOURS] squared and rising; inf for none
    others: np.ndarray  # [N, NEIGHBOURS] the neighbours' positions; -1 for none

    def pairs(self, mask: np.ndarray) -> np.ndarray:
        """Return the positions [P, 2] of each sample and neighbour under `mask`, closest first."""
        mask = mask & (self.others >= 0)
        pairs = np.stack([mask.nonzero()[0], self.others[mask]], 1)
        return pairs[self.distances[mask].argsort(kind="stable")]


def nearest(rows: Rows, queries: Rows | None = None) -> Neighbours:
    """Find the nearest of `rows` to each of `queries`, or else to each of `rows` but itself.

    Random landmarks cut large data into overlapping cells, and a sample is compared within its own.
    """
    count, own = len(rows), rows if queries is None else queries
    distances = torch.full((len(own), NEIGHBOURS + 1), torch.inf)  # one may be the sample itself
    others = torch.full((len(own), NEIGHBOURS + 1), -1)
    landmarks = F.normalize(rows.sample(1 if count <= _EXACT else count // _CELL).unique(dim=0))
    heights, cells = _cells(rows, landmarks)
    own_heights, homes = (heights, cells) if queries is None else _cells(queries, landmarks)
    members_of = _by_cell(heights, cells, len(landmarks))
    askers_of = _by_cell(own_heights[:, :1], homes[:, :1], len(landmarks))
    for (all_members, height), (all_askers, own_height) in zip(members_of, askers_of, strict=True):
        # A crowded cell is cut by the height along its landmark, which near-duplicates share.
        starts = torch.arange(0, len(height), _part(len(height)))[1:]
        parts = all_askers.tensor_split(torch.searchsorted(own_height, height[starts]))
        for members, askers in zip(all_members.tensor_split(starts), parts, strict=True):
            x, k = rows(members), min(NEIGHBOURS + 1, len(members))
            squares = x.square().sum(1)
            for block in askers.split(_QUERIES):
                y = own(block)
                best = torch.addmm(squares, y, x.T, alpha=-2).topk(k, largest=False)[1]
                # The product's rounding would hide how close the closest are.
                distances[block, :k] = (x[best] - y[:, None]).square().sum(2).cpu()
                others[block, :k] = members[best.cpu()]
    if queries is None:
        itself = others == torch.arange(count)[:, None]
        distances[itself], others[itself] = torch.inf, -1
    distances, order = distances.topk(NEIGHBOURS, largest=False)
    return Neighbours(distances.numpy(), others.gather(1, order).numpy())


def _part(count: int) -> int:
    """Return the size of the fewest equal parts that are small enough to compare in full."""
    return math.ceil(count / math.ceil(count / _EXACT)) if count else 1


def _cells(rows: Rows, landmarks: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's heights along its best few landmarks, and which landmarks those are."""
    overlap = min(_OVERLAP, len(landmarks))
    # Small results that were allocated between the large products would stop their memory's reuse.
    heights = torch.empty(len(rows), overlap)
    cells = torch.empty(len(rows), overlap, dtype=torch.int64)
    for block in rows.blocks():
        best = (rows(block) @ landmarks.T).topk(overlap)
        heights[block], cells[block] = best.values.cpu(), best.indices.cpu()
    return heights, cells


def _by_cell(heights: Tensor, cells: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """Return the rows in each of `count` cells with their heights, from the lowest up."""
    height, cell = heights.flatten(), cells.flatten()
    order = height.argsort()
    order = order[cell[order].argsort(stable=True)]
    sizes = cell.bincount(minlength=count).tolist()
    rows = order // cells.shape[1]
    return list(zip(rows.split(sizes), height[order].split(sizes), strict=True))
