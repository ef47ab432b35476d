"""What the tempered form adds to the density: its order, its class prior and its link."""

import math

from torch import Tensor

from student_ext.loss.bases import one_minus_exp

# The share of the prior that is spread evenly. It caps the weight of a class that was never seen.
EVEN = 0.01


def order(classes: int) -> float:
    """a. It grows as ln K, or the far classes would fill the mean and look-alikes get no push."""
    return max(2.0, 1.5 * math.log10(classes / 10))


def sharpness(classes: int) -> float:
    """What multiplies z in predictions."""
    return max(2.0, math.log(classes) / 1.7)


def prior(counts: Tensor, counted: Tensor, classes: int) -> Tensor:
    """pi of some classes, from their counts as floats and the sum of all counts."""
    return (1 - EVEN) * (counts + 1) / (counted + classes) + EVEN / classes


def link(log_posterior: Tensor, prior: Tensor, order: float) -> tuple[Tensor, Tensor]:
    """ln p [B, K] for the base loss, and that loss's weight [K]."""
    log_v, lift = log_posterior / order, prior ** (-1 / order)
    bulk = (prior * lift * log_v.exp()).sum(1, keepdim=True)
    return -one_minus_exp(log_v) - bulk / lift, order * lift
