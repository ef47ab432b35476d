"""The logits behind predictions, without margin. All but `logits` stay within the workspace."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from student_ext.loss import checks, density, precision
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options

_ROWS = 4096  # rows at a time, so that a tile stays wide however many rows there are
_TEMPORARIES = 6  # what callers hold beside a tile, in tiles
_PER_CLASS = 16  # what a class costs beside its column and its mean, in rows


class Best(NamedTuple):
    z: Tensor  # [B, k]: the largest logits over the temperature
    classes: Tensor  # [B, k]
    log_sum: Tensor  # [B]: the logsumexp of all

    def merged(self, other: "Best", k: int) -> "Best":
        z, classes = (torch.cat(pair, 1) for pair in zip(self[:2], other[:2], strict=True))
        z, order = z.topk(min(k, z.shape[1]), dim=1)
        return Best(z, classes.gather(1, order), torch.logaddexp(self.log_sum, other.log_sum))


def terms(
    classes: Classes, options: Options, dtype: torch.dtype, of: Tensor | slice
) -> tuple[Tensor, Tensor, Tensor]:
    """peak, power and rate of some classes, whose logit is peak - power log1p(rate (1 - cos))."""
    n, dim = classes._replace(dof=classes.dof[of]).n(options).to(dtype), classes.means.shape[1]
    sharpness = classes.constants(options).sharpness
    peak = sharpness * density.log_peak(n, dim) + _shift(classes, dtype, of)
    return peak, sharpness * (n + math.log(dim)) / 2, options.scale / n


def _shift(classes: Classes, dtype: torch.dtype, of: Tensor | slice) -> Tensor | float:
    return classes.shares(dtype, of).log() if classes.has_prior else 0.0


def logits(features: Tensor, classes: Classes, options: Options) -> Tensor:
    """[..., K], in ordinary differentiable and exportable operations."""
    dtype = precision.accumulator(features, classes.means, classes.dof)
    constants = classes.constants(options)
    with precision.no_autocast(features):
        cos = density.cosines(features.to(dtype), classes.means.to(dtype), constants)
        n, dim = classes.n(options).to(dtype), features.shape[-1]
        z = density.log_density(options.scale * (1 - cos), n, dim)
        return constants.sharpness * z + _shift(classes, dtype, slice(None))


def of_labels(features: Tensor, classes: Classes, options: Options, labels: Tensor) -> Tensor:
    """Each row's logit for its label, [B]."""
    dtype = precision.accumulator(features, classes.means, classes.dof)
    peak, power, rate = terms(classes, options, dtype, labels)
    gap = density.paired(features, classes.means[labels], classes.constants(options))
    return peak - power * (rate * gap).log1p()


def tiles(features: Tensor, classes: Classes, options: Options) -> Iterator[tuple[int, Tensor]]:
    """(first class, logits [B, some classes]) in class order. Call it under no_grad."""
    dtype = precision.accumulator(features, classes.means, classes.dof)
    per_class = _TEMPORARIES * dtype.itemsize * (sum(features.shape) + _PER_CLASS)
    width, constants = max(16, options.room // per_class), classes.constants(options)
    unit_features = density.unit_features(features.to(dtype), constants)
    for first in range(0, classes.means.shape[0], width):
        some = slice(first, first + width)
        peak, power, rate = terms(classes, options, dtype, some)
        with precision.no_autocast(features):
            cos = unit_features @ density.unit_means(classes.means[some].to(dtype), constants).T
        yield first, cos.sub_(1).mul_(-rate).clamp_(min=0).log1p_().mul_(-power).add_(peak)


def best(features: Tensor, classes: Classes, options: Options, temperature: Tensor, k: int) -> Best:
    if not torch.compiler.is_compiling() and features.shape[0] > _ROWS:
        blocks = [best(x, classes, options, temperature, k) for x in features.split(_ROWS)]
        return Best(*map(torch.cat, zip(*blocks, strict=True)))
    found = None
    for first, tile in tiles(features, classes, options):
        z, columns = tile.div_(temperature).topk(min(k, tile.shape[1]), dim=1)
        more = Best(z, columns + first, tile.logsumexp(1))
        found = more if found is None else found.merged(more, k)
    assert found is not None
    return found


def label_rank(features: Tensor, classes: Classes, options: Options, labels: Tensor) -> Tensor:
    """How many classes have a larger logit than the label, [B]. Ignored rows give 0."""
    labels, ignored = checks.known_labels(labels, classes.total, options.ignore_index)
    own, rank = of_labels(features, classes, options, labels)[:, None], torch.zeros_like(labels)
    for first, tile in tiles(features, classes, options):
        columns = torch.arange(first, first + tile.shape[1], device=tile.device)
        rank += (~(tile <= own) & (columns != labels[:, None])).sum(1)
    return rank.masked_fill(ignored, 0)
