"""The loss as a pure function, and the base losses on any logits."""

import functools
from typing import Any

import torch
from torch import Tensor

from student_ext.head import call
from student_ext.loss import bases, checks, eager, precision, tempered
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.regularizers import Regularizer
from student_ext.loss.targets import MixedTarget, Target


def student_loss(
    features: Tensor,
    means: Tensor,
    dof: Tensor,
    target: Tensor | MixedTarget,
    *,
    base: bases.BaseLike = "ce",
    margin: float | None = None,
    center_weight: float | None = None,
    form: str = "tempered",
    robustness: float | None = None,
    weight: Tensor | None = None,
    counts: Tensor | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
    workspace: int | None = None,
    regularizer: Regularizer | None = None,
) -> Tensor:
    """The Student loss of `features` [..., D] under `means` [K, D] and `dof` [K], which is n.

    `counts` [K] says how often each label occurs; without it, all are equally common. The other
    keywords are those of `StudentLoss`.
    """
    given = base, margin, center_weight, form, label_smoothing, ignore_index, reduction, backend
    options = _options(robustness, *given, workspace, regularizer)
    checks.check_means(means)
    total, tally = means.shape[0], None
    if weight is not None:
        checks.check_tensor("weight", weight)
        weight = weight.detach()
    if counts is not None:
        checks.check_counts(counts, total, form, means.device)
        tally = tempered.tally(counts)
    classes = Classes(means, dof, False, weight, total, None, tally)
    return call.loss(features, classes, target, options)


def _options(*values: Any) -> Options:
    """Options that are plain values are made and checked only once."""
    known = not torch.compiler.is_dynamo_compiling() and _PLAIN.issuperset(map(type, values))
    return (_known_options if known else _new_options)(*values)


def _new_options(robustness: float | None, *first: Any) -> Options:
    return Options(*first, robustness=robustness)  # type: ignore[misc]


_PLAIN = frozenset([str, int, float, type(None)])
_known_options = functools.lru_cache(256, typed=True)(_new_options)


def base_loss(
    logits: Tensor,
    target: Tensor | MixedTarget,
    base: bases.BaseLike = "ce",
    *,
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """A base loss on the `logits` [B, K] of any head, such as a linear one. It runs eagerly."""
    options = Options(
        base=base, label_smoothing=label_smoothing, ignore_index=ignore_index, reduction=reduction
    )
    checks.check_floats("logits", logits)
    shape = tuple(logits.shape)
    if logits.ndim < 2 or shape[-1] < 2:
        raise ValueError(f"logits must have shape [B, ..., K] with K >= 2, but has {shape}")
    classes, dtype = shape[-1], precision.accumulator(logits)
    if weight is not None:
        checks.check_per_class("weight", weight, classes, logits.device)
        weight = weight.detach().to(dtype)
    parsed = Target.parse(target, logits, classes)
    fits_channels_first = isinstance(target, Tensor) and target.shape[1:] in (shape[1:], shape[2:])
    if logits.ndim > 2 and fits_channels_first:
        raise ValueError(
            f"logits {shape} could have their classes second, as for F.cross_entropy, or last. "
            "Move the classes last and flatten the rest: pass [N, K]"
        )
    with precision.no_autocast(logits):
        t = parsed.dense(classes, options, dtype)
        log_p = eager.log_posterior(logits.flatten(0, -2).to(dtype))
        resolved = bases.resolve(base, classes, "linear")
        terms = resolved.loss(log_p, t) + resolved.row_loss(log_p, t, None)
        weights = t if weight is None else torch.where(t == 0, 0, weight * t)
        # A class masked with a logit of -inf has an infinite term, which must not meet t = 0.
        loss = parsed.reduce((weights * torch.where(t == 0, 0, terms)).sum(1), weight, options)
    return loss.view(shape[:-1]) if reduction == "none" else loss
