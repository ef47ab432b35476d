"""The linear layer that is closest to a head.

A class's logit rises with its cosine, so rows along the means give the head's answers, and the
centring of the features folds into them. The bias holds the prior, and what unequal n add. The head
ignores a feature's length and a linear layer does not, so the bias is right for one length only.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from student_ext.head.temperature import fit_temperature
from student_ext.loss import density, logits, precision
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options

_CONTESTED = 0.4  # about the cosine at which two classes compete for a row
_SPREAD = 0.6  # a feature's standard deviation after a batch norm and a ReLU
_RIVALS = 16  # how many of a row's best classes the bias is judged on
# The factors that are tried on the bias. The first wins a tie, so they move outward from 1.
_FACTORS = [2 ** (step / 8) for step in sorted(range(-16, 17), key=abs)]


class Layer(NamedTuple):
    weight: Tensor  # [K, D]
    bias: Tensor  # [K]

    def module(self, dtype: torch.dtype) -> nn.Linear:
        classes, dim = self.weight.shape
        linear = nn.Linear(dim, classes, device="meta")
        linear.weight, linear.bias = (nn.Parameter(tensor.to(dtype)) for tensor in self)
        return linear

    def over(self, temperature: Tensor | float) -> "Layer":
        return Layer(self.weight.div_(temperature), self.bias / temperature)

    def tile(self, rows: Tensor, first: int, width: int) -> Tensor:
        some = slice(first, first + width)
        return torch.addmm(self.bias[some], rows, self.weight[some].T)

    def tiles(self, rows: Tensor, workspace: int) -> Iterator[tuple[int, Tensor]]:
        width = max(16, workspace // (6 * rows.itemsize * len(rows)))
        for first in range(0, len(self.weight), width):
            yield first, self.tile(rows, first, width)

    def products(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Each row's product with the weights of its own classes `columns` [N, k]."""
        return torch.stack([(rows * self.weight[column]).sum(1) for column in columns.T], 1)


def guessed(classes: Classes, options: Options, temperature: Tensor) -> Layer:
    """The layer for features of a usual length.

    Its bias is the prior alone, so that without one a wrong guess changes no answer.
    """
    length = _SPREAD * math.sqrt(classes.means.shape[1])
    weight, _ = _tangent(classes, options, _CONTESTED, length)
    prior = classes.shares(weight.dtype).log()
    return Layer(weight, prior - prior.max()).over(temperature)


def fitted(
    classes: Classes, options: Options, temperature: Tensor, rows: Tensor, labels: Tensor | None
) -> Layer:
    """The layer whose bias gives the head's answers on most of `rows`.

    Its scale is fitted to `labels`, or else to the head's own probabilities.
    """
    rows, constants = rows.to(precision.accumulator(classes.means)), classes.constants(options)
    length = (rows * density.unit_features(rows, constants)).sum(1).mean().item()
    if not 0 < length < math.inf:
        raise ValueError("features must be finite, and must not all be constant")
    best = logits.best(rows, classes, options, temperature, min(_RIVALS, classes.total))
    gaps = [density.paired(rows, classes.means[k], constants) for k in best.classes.T[:2]]
    layer = _tangent(classes, options, 1 - torch.cat(gaps).mean().item(), length).over(temperature)
    products, bias = layer.products(rows, best.classes), layer.bias[best.classes]
    layer.bias.mul_(max(_FACTORS, key=lambda f: int(((products + f * bias).argmax(1) == 0).sum())))

    # The cross-entropy depends on the targets only through each row's expected logit under them.
    if labels is None:
        expected = rows.new_zeros(len(rows))
        for first, tile in logits.tiles(rows, classes, options):
            p = tile.div_(temperature).sub_(best.log_sum[:, None]).exp_()
            expected += p.mul_(layer.tile(rows, first, p.shape[1])).sum(1)
    else:  # smoothed as by Platt (1999), so that rows without a mistake do not claim certainty
        own = layer.products(rows, labels[:, None])[:, 0] + layer.bias[labels]
        expected = own.lerp(rows @ layer.weight.mean(0) + layer.bias.mean(), 1 / (len(rows) + 2))
    tiles = partial(layer.tiles, rows, options.room)
    return layer.over(fit_temperature(tiles, expected, lambda sums: sums[None]))


def _tangent(classes: Classes, options: Options, cosine: float, length: float) -> Layer:
    """The head's logits near this cosine, for features of this length."""
    dtype, constants = precision.accumulator(classes.means), classes.constants(options)
    peak, power, rate = logits.terms(classes, options, dtype, slice(None))
    gap = rate * (1 - cosine)
    level, slope = peak - power * gap.log1p(), (power * rate / (1 + gap)).mean()
    weight = density.unit_means(classes.means.to(dtype), constants).mul_(slope / length)
    if constants.centred:
        weight -= weight.mean(1, keepdim=True)
    return Layer(weight, level - level.max())
