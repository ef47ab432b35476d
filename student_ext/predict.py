"""Predictions from softmax(z), without margin. All but `logits` stay within the workspace."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from student_ext import density, precision
from student_ext.options import Options

_ROWS = 4096  # rows at a time, so that a tile stays wide however many rows there are
_TEMPORARIES = 6  # what callers hold beside a tile, in tiles
_PER_CLASS = 16  # what a class costs beside its column and its mean, in rows


def logits(features: Tensor, means: Tensor, dof: Tensor, scale: float) -> Tensor:
    """z [..., K], in ordinary differentiable and exportable operations."""
    dtype = precision.accumulator(features, means, dof)
    with precision.no_autocast(features):
        cos = density.unit(features.to(dtype)) @ density.unit(means.to(dtype)).T
        return density.log_density(scale * (1 - cos), dof.to(dtype), means.shape[1])


def logit_tiles(
    features: Tensor, means: Tensor, dof: Tensor, options: Options
) -> Iterator[tuple[int, Tensor]]:
    """(first class, z [B, some classes]) in class order, with no gradient."""
    dtype = precision.accumulator(features, means, dof)
    rows, dim = features.shape
    width = max(
        16, options.workspace // (_TEMPORARIES * dtype.itemsize * (rows + dim + _PER_CLASS))
    )
    unit_features = density.unit(features.detach().to(dtype))
    for first in range(0, means.shape[0], width):
        unit_means = density.unit(means.detach()[first : first + width].to(dtype))
        n = dof.detach()[first : first + width].to(dtype)
        with precision.no_autocast(features):
            u = (unit_features @ unit_means.T).sub_(1).mul_(-options.scale / n).clamp_(min=0)
        yield first, u.log1p_().mul_((n + math.log(dim)) / -2).add_(density.log_peak(n, dim))


def top_logits(
    features: Tensor,
    means: Tensor,
    dof: Tensor,
    k: int,
    options: Options,
    temperature: Tensor | float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The k largest z / temperature [B, k], their classes [B, k], and the log of the sum [B]."""
    if not torch.compiler.is_compiling() and features.shape[0] > _ROWS:
        blocks = [top_logits(x, means, dof, k, options, temperature) for x in features.split(_ROWS)]
        z, classes, log_sum = (torch.cat(parts) for parts in zip(*blocks, strict=True))
        return z, classes, log_sum
    rows = features.shape[0]
    z = features.new_empty(rows, 0, dtype=precision.accumulator(features, means, dof))
    classes = features.new_empty(rows, 0, dtype=torch.int64)
    log_sum = z.new_full((rows,), -math.inf)
    for first, tile in logit_tiles(features, means, dof, options):
        tile.div_(temperature)
        log_sum = torch.logaddexp(log_sum, tile.logsumexp(1))
        best, columns = tile.topk(min(k, tile.shape[1]), dim=1)
        z, classes = torch.cat([z, best], 1), torch.cat([classes, columns + first], 1)
        z, order = z.topk(min(k, z.shape[1]), dim=1)
        classes = classes.gather(1, order)
    return z, classes, log_sum


def topk(
    features: Tensor,
    means: Tensor,
    dof: Tensor,
    k: int,
    options: Options,
    temperature: Tensor | float = 1.0,
) -> tuple[Tensor, Tensor]:
    z, classes, log_sum = top_logits(features, means, dof, k, options, temperature)
    return (z - log_sum[:, None]).exp(), classes


def center_distance(features: Tensor, own_means: Tensor, scale: float) -> Tensor:
    dtype = precision.accumulator(features, own_means)
    units = density.unit(features.to(dtype)), density.unit(own_means.to(dtype))
    return density.paired_distances(*units, scale)


def label_logits(
    features: Tensor, means: Tensor, dof: Tensor, labels: Tensor, scale: float
) -> Tensor:
    """z_y [B]."""
    d = center_distance(features, means[labels], scale)
    return density.log_density(d, dof[labels].to(d.dtype), means.shape[1])


def label_rank(
    features: Tensor, means: Tensor, dof: Tensor, labels: Tensor, options: Options
) -> Tensor:
    """How many classes have a larger z than the label, [B]."""
    own = label_logits(features, means, dof, labels, options.scale)[:, None]
    rank = torch.zeros_like(labels)
    for first, tile in logit_tiles(features, means, dof, options):
        columns = torch.arange(first, first + tile.shape[1], device=tile.device)
        rank += (~(tile <= own) & (columns != labels[:, None])).sum(1)
    return rank
