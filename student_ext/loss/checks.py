"""Checks of user input. Every error names the argument and its value."""

import math

import numpy as np
import torch
from torch import Tensor

from student_ext import torch_private
from student_ext.loss.precision import FLOATS

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, but is {value!r}")


def check_number(
    name: str,
    value: float,
    *,
    high: float = math.inf,
    open_low: bool = False,
    open_high: bool = False,
) -> None:
    """Require a finite number from 0 to `high`."""
    if isinstance(value, bool) or not isinstance(value, (float, int, np.floating, np.integer)):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    open_high = open_high or high == math.inf
    above = value > 0 if open_low else value >= 0
    below = value < high if open_high else value <= high
    if not (above and below):
        interval = f"{'(' if open_low else '['}0, {high:g}{')' if open_high else ']'}"
        raise ValueError(f"{name} must lie in {interval}, but is {value!r}")


def check_integer(name: str, value: int, low: float = -math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, but is {value!r}")
    if value < low:
        raise ValueError(f"{name} must be at least {low}, but is {value}")


def check_tensor(name: str, value: Tensor, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(value).__name__}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the other inputs are on {device}")


def check_floats(name: str, value: Tensor, device: torch.device | None = None) -> None:
    check_tensor(name, value, device)
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must be float64, float32, float16 or bfloat16, not {value.dtype}")


def check_per_class(name: str, value: Tensor, classes: int, device: torch.device) -> None:
    check_floats(name, value, device)
    if value.shape != (classes,):
        raise ValueError(f"{name} must have shape ({classes},), but has {tuple(value.shape)}")


def check_means(means: Tensor) -> None:
    check_floats("means", means)
    if means.ndim != 2 or means.shape[0] < 2 or means.shape[1] < 1:
        raise ValueError(
            f"means must have shape [K, D] with at least 2 classes, but has {tuple(means.shape)}"
        )


def checked_rows(features: Tensor, means: Tensor) -> Tensor:
    """`features` [..., D] as [B, D]."""
    check_floats("features", features, means.device)
    if features.ndim < 2 or features.shape[-1] != means.shape[-1]:
        raise ValueError(
            f"features must have shape [B, ..., {means.shape[-1]}] to match the means, "
            f"but has {tuple(features.shape)}"
        )
    return as_rows(features)


def as_rows(features: Tensor) -> Tensor:
    return features if features.ndim == 2 else features.flatten(0, -2)


def check_counts(
    counts: Tensor, classes: int, form: str, device: torch.device | None = None
) -> None:
    check_tensor("counts", counts, device)
    if form != "tempered":
        raise ValueError(f"counts are for the tempered form, but form is {form!r}")
    if counts.shape != (classes,):
        raise ValueError(f"counts must have shape ({classes},), but has {tuple(counts.shape)}")
    if can_read(counts) and not (counts.isfinite() & (counts >= 0)).all():
        raise ValueError("counts must be finite and at least 0")


def check_k(k: int, classes: int) -> None:
    check_integer("k", k, 1)
    if k > classes:
        raise ValueError(f"k must be at most num_classes ({classes}), but is {k}")


def can_read(tensor: Tensor) -> bool:
    """Whether the values can be looked at without waiting on a GPU or breaking a trace."""
    if torch.compiler.is_compiling() or torch_private.in_functorch():
        return False
    return type(tensor) in (Tensor, torch.nn.Parameter) and not (tensor.is_cuda or tensor.is_meta)


def check_dof(dof: Tensor) -> None:
    if can_read(dof) and (least := dof.detach().min().item()) <= 0:
        raise ValueError(f"dof must be positive, but holds {least}")


def checked_labels(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """The labels, once each is a class or ignored. On a GPU a bad one is a device-side assert."""
    bad = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
    if can_read(labels):
        if bad.any():
            raise ValueError(
                f"target holds the label {labels[bad][0].item()}, which is outside "
                f"[0, {classes}) and is not ignore_index ({ignore_index})"
            )
        return labels
    if torch_private.in_functorch():
        return labels  # vmap has no assert; the indexing that follows has its own
    torch_private.assert_on_device(~bad.any(), "target holds a label outside [0, num_classes)")
    return labels.masked_fill(bad, 0)


def known_labels(labels: Tensor, classes: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Labels that are safe to index with, and where they were ignored."""
    ignored = labels == ignore_index
    return checked_labels(labels, classes, ignore_index).masked_fill(ignored, 0), ignored


def check_plain(target: Tensor, rows: Tensor) -> None:
    """Require one integer label for each of `rows` [..., D]."""
    check_integers("target", target, rows.device)
    if target.shape != rows.shape[:-1]:
        raise ValueError(
            f"an integer target must have shape [{leading(rows)}], but has {tuple(target.shape)}"
        )


def check_integers(name: str, labels: Tensor, device: torch.device) -> None:
    check_tensor(name, labels, device)
    if labels.dtype not in _INTEGERS:
        raise TypeError(f"{name} must hold integer labels, not {labels.dtype}")


def leading(rows: Tensor) -> str:
    return ", ".join(str(size) for size in rows.shape[:-1])
