"""The check of a call's tensors. The kernels see only addresses, and trust the sizes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from student_ext.backends.interface import JNPL, Inputs, Outlines, Spec
from student_ext.loss.precision import FLOATS


def check_inputs(outlines: Outlines, spec: Spec, sharded: bool) -> None:
    """`outlines` are those of Inputs."""
    features, means, _, labels, weights, class_weight, _, prior, tally = (
        outline and outline[0] for outline in outlines
    )
    mixed = labels is not None and weights is not None
    matrices = (features, means, labels) if mixed else (features, means)
    if any(len(shape) != 2 for shape in matrices) or 0 in means:
        raise ValueError("features, means and mixed labels must be matrices, and means not empty")
    (batch, dim), classes = features, means[0]
    double = torch.float64 in (outline[1] for outline in outlines[:3]) and not spec.half
    wide = (torch.float64 if double else torch.float32,)
    slots = (batch, labels[1]) if mixed else (batch,)
    dense = labels is None and weights is not None and not sharded
    wanted = (
        ((batch, dim), FLOATS),
        ((classes, dim), FLOATS),
        ((classes,), wide),
        None if dense else (slots, (torch.int64,)),
        ((batch, classes), FLOATS) if dense else (slots, wide) if mixed else None,
        None if class_weight is None else ((classes,), wide),
        ((batch, 2), (torch.float32,)) if spec.term == JNPL else None,
        None if prior is None else ((classes,), wide),
        None if tally is None else ((classes + 1,), (torch.float64,)),
    )
    require(Inputs._fields, outlines, wanted, outlines[2][2])


def require(names: Any, outlines: Any, wanted: Any, device: torch.device) -> None:
    """Each entry of `wanted` is a shape and the dtypes that are allowed, or None for no tensor."""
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


def alignments(tensors: Iterable[Tensor | None]) -> tuple[bool, ...]:
    """Whether each tensor starts at a multiple of 16 bytes, which Triton would rely on."""
    found = []
    for tensor in tensors:
        if tensor is not None:
            address = tensor.data_ptr()
            if not address and tensor.numel() and not tensor.is_meta:  # as sharding libraries do
                raise ValueError(f"the memory of an input of shape {tuple(tensor.shape)} was freed")
            found.append(address % 16 == 0)
    return tuple(found)
