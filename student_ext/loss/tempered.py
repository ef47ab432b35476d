"""What the tempered form adds to the density: its order, its robustness and its class prior."""

import math

import torch
from torch import Tensor

LEAST_DOF = 0.5  # a flatter density than the authors', so that hard samples still pull
SHORTEST = 0.02  # a shorter mean is divided by this length, and so acts as a linear layer's row
USUAL = 0.35  # the robustness. A higher one slows a network that underfits
NARROWEST_CENTRED = 8  # centring costs a dimension, which narrower features cannot spare
# The softest loss has this factor on a, and this margin. Both keep well-fitted samples pulling.
SOFT_ORDER, SOFT_MARGIN = 0.45, 0.3

# The share of the prior that is spread evenly. It caps the weight of a class that was never seen.
EVEN = 0.01
# Added to a robustness q, so that (P^q - 1) / q is ln P at q = 0 with no case of its own.
TINY = 1e-13


def order(classes: int) -> float:
    """a. It grows with ln K, as the nearest of K classes comes nearer.

    With less, the far classes would fill the sum and look-alikes get no push.
    """
    return 4.25 + 0.9 * max(0, math.log(classes / 1000))


def flattening(dim: int) -> float:
    """A factor on a. The density steepens as ln D, and wide features memorise more easily too."""
    return (math.log(256) / math.log(max(256, dim))) ** (4 / 3)


def usual_robustness(classes: int) -> float:
    """A row's weight follows its label's density to the power a q, so q falls as a grows."""
    return min(USUAL, 1.6 / order(classes))


def robustness(classes: int, dim: int) -> float:
    """The default q."""
    return usual_robustness(classes) + 0.6 * _memorises(classes, dim)


def center_weight(classes: int, dim: int, robustness: float) -> float:
    """The default lambda, a pull that q does not mute.

    Before the features tell them apart, a rare class's samples look like wrong labels of a common
    one. With a high q and no such pull, that class would never be learnt.
    """
    return 0.12 * _memorises(classes, dim) * robustness


def sharpness(classes: int, dim: int) -> float:
    """What multiplies z in predictions. A high q makes the training logits too sure."""
    return max(5.0, math.log(classes)) * (1 - 0.5 * _memorises(classes, dim))


def _memorises(classes: int, dim: int) -> float:
    """From 0 to 1, how far a head's size suggests a network that learns wrong labels by heart.

    About ten classes on narrow features are the mark of a small network trained from scratch. A
    high q holds rare classes back, so it is not for wide features, which are mostly a short
    fine-tune's, nor for a handful of classes, where one often has most of the samples.
    """
    return ramp(classes, 5, 10) * ramp(classes, 20, 10) * ramp(dim, 384, 224)


def prior(tally: Tensor, of: Tensor | slice) -> Tensor:
    """pi of some classes, from `tally` [K + 1], which holds each count and then their sum."""
    classes = tally.shape[0] - 1
    return (1 - EVEN) * (tally[:-1][of] + 1) / (tally[-1] + classes) + EVEN / classes


def tally(counts: Tensor) -> Tensor:
    counts = counts.detach().to(tally_dtype(counts.device))
    return torch.cat([counts, counts.sum()[None]])


def tally_dtype(device: torch.device) -> torch.dtype:
    """A float, since an EMA of a model's buffers would round integers down at every step."""
    return torch.float32 if device.type == "mps" else torch.float64  # Apple's GPUs lack float64


def temper(log_posterior: Tensor, robustness: float) -> Tensor:
    """The ln p that the base loss sees: (P^q - 1) / q."""
    return -one_minus_exp((robustness + TINY) * log_posterior) / (robustness + TINY)


def ramp(size: int, zero_at: int, one_at: int) -> float:
    return min(max(math.log(size / zero_at) / math.log(one_at / zero_at), 0.0), 1.0)


def one_minus_exp(log_p: Tensor) -> Tensor:
    # expm1's own derivative, result + 1, loses a small p; exp's derivative keeps it.
    p = log_p.exp()
    return -torch.expm1(log_p.detach()) - (p - p.detach())
