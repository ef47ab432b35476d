"""The semi-supervised term for dropped samples. `--semi-term` takes any function like it."""

from __future__ import annotations

from collections.abc import Callable
from pkgutil import resolve_name

from torch import Tensor

from student_ext.data import InputError

from .architecture.heads import IGNORE
from .architecture.network import Network

Term = Callable[[Network, Tensor, Tensor, float], tuple[Tensor, Tensor]]


def fixmatch(
    network: Network, weak: Tensor, strong: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    """A confident prediction on the weak view is the strong view's target (Sohn et al. 2020).

    Returns the loss, and the share of the samples that it used.
    """
    confidence, predicted = (best[:, 0] for best in network.predict(weak))
    confident = confidence >= threshold
    used = confident.float().mean()
    return used * network.loss(strong, predicted.where(confident, IGNORE)), used


def find_term(name: str) -> Term:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"--semi-term {name}: {error}") from error
