"""The check of a call's tensors, on their outlines. The kernels see only addresses."""

from typing import Any, NamedTuple

import torch

from student_ext.backends import interface
from student_ext.backends.interface import Inputs
from student_ext.loss.precision import FLOATS
from student_ext.triton_kernels.signature import Signature, sign


class Outline(NamedTuple):
    """An entry of `interface.outlines`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def checked(
    outlines: tuple[Any, ...], integers: tuple[int, ...], smooths: bool, sharded: bool
) -> Signature:
    """`outlines` are those of Inputs."""
    given = features, means, _, labels, weights, class_weight, _, prior, tally = [
        entry and Outline(*entry) for entry in outlines
    ]
    matrices = (features, means, labels if labels and weights else features)
    if any(len(matrix.shape) != 2 for matrix in matrices) or 0 in means.shape:
        raise ValueError("features, means and mixed labels must be matrices, and means not empty")
    s = sign(given, integers, smooths)
    double = torch.float64 in (s.features, s.means, s.wide) and not s.half
    wide, int64 = (torch.float64 if double else torch.float32,), (torch.int64,)
    slots = (s.batch, 0 if s.term == interface.BEST else s.given) if weights else (s.batch,)
    dense = s.target == "dense" and not sharded
    wanted = (
        ((s.batch, s.dim), FLOATS),
        ((s.classes, s.dim), FLOATS),
        ((s.classes,), wide),
        None if dense else (slots, int64),
        ((s.batch, s.classes), FLOATS) if dense else weights and (slots, wide),
        class_weight and ((s.classes,), wide),
        ((s.batch, 2), (torch.float32,)) if s.term == interface.JNPL else None,
        prior and ((s.classes,), wide),
        tally and ((s.classes + 1,), (torch.float64,)),
    )
    _require(Inputs._fields, outlines, wanted, s.device)
    return s


def check_backward(outlines: tuple[Any, ...], s: Signature) -> None:
    """`outlines` are those of the upstream gradient and the forward pass's arena."""
    wanted = (
        (() if s.reduction else (s.batch,), (s.wide,)),
        ((s.state().size,), (torch.uint8,)),
    )
    _require(("grad", "the saved state"), outlines, wanted, s.device)


def _require(names: Any, outlines: Any, wanted: Any, device: torch.device) -> None:
    for name, outline, want in zip(names, outlines, wanted, strict=True):
        if (outline is None) != (want is None):
            raise ValueError(f"{name} is {'missing' if want else 'not expected'}")
        if want is None:
            continue
        shape, dtype, place = outline
        if (shape, place) != (want[0], device) or dtype not in want[1]:
            raise ValueError(
                f"{name} is {dtype} {list(shape)} on {place}, but the other tensors need "
                f"{' or '.join(map(str, want[1]))} {list(want[0])} on {device}"
            )
