"""The loss as a function: check the input once, then hand it to a backend."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from student_ext import backends, bases, checks, eager, precision
from student_ext.backends import fused, ops, repeat
from student_ext.options import WORKSPACE, Options
from student_ext.regularizers import Regularizer
from student_ext.targets import MixedTarget, Target

_shared_options = functools.lru_cache(maxsize=128, typed=True)(Options)


def _options(**keywords: Any) -> Options:
    """Equal keywords give the same object, by which `repeat` knows a call again."""
    if not torch.compiler.is_compiling():
        with contextlib.suppress(TypeError):  # unhashable, or wrong: Options will say which
            return _shared_options(**keywords)
    return Options(**keywords)


def student_loss(
    features: Tensor,
    means: Tensor,
    dof: Tensor,
    target: Tensor | MixedTarget,
    *,
    base: bases.BaseLike = "ce",
    margin: float = 0.1,
    center_weight: float = 0.05,
    form: str = "bounded",
    weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
    workspace: int = WORKSPACE,
    regularizer: Regularizer | None = None,
) -> Tensor:
    """The Student loss of `features` [..., D] under `means` [K, D] and `dof` [K], which is n.

    The keywords are those of `StudentLoss`.
    """
    options = _options(
        base=base,
        margin=margin,
        center_weight=center_weight,
        form=form,
        label_smoothing=label_smoothing,
        ignore_index=ignore_index,
        reduction=reduction,
        backend=backend,
        workspace=workspace,
        regularizer=regularizer,
    )
    checks.check_means(means)
    checks.check_per_class("dof", dof, means.shape[0], means.device)
    checks.check_dof(dof)
    return evaluate(features, fused.Classes(means, dof, False, weight), target, options)


def evaluate(
    features: Tensor, classes: fused.Classes, target: Tensor | MixedTarget, options: Options
) -> Tensor:
    key, given = repeat.identify(features, classes, target, options)
    if key is not None and (known := repeat.seen.get(key)):
        return known[0](*given)

    means, dof, _, weight = classes
    checks.check_features(features, means)
    if weight is not None:
        checks.check_per_class("weight", weight, means.shape[0], means.device)
        weight = weight.detach().to(precision.accumulator(features, means, dof))
        classes = classes._replace(weight=weight)
    parsed = Target.parse(target, features, means.shape[0])
    rows = features if features.ndim == 2 else features.flatten(0, -2)
    backend = backends.choose(options, rows)
    if backend == "eager":
        loss = eager.student_loss(rows, means, classes.n(options), parsed, weight, options)
    elif options.regularizer is not None:
        loss = fused.Passes(rows, classes, options).loss(backend, parsed)
    else:
        inputs, spec = fused.describe(rows, classes, parsed, options, means.shape[0])
        repeat.remember(key, given, backend, inputs, spec, options)
        loss = ops.run(backend, inputs, spec)
    return loss.view(features.shape[:-1]) if options.reduction == "none" else loss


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
    """A base loss on the `logits` [..., K] of any head, such as a linear one. It runs eagerly."""
    options = Options(
        base=base, label_smoothing=label_smoothing, ignore_index=ignore_index, reduction=reduction
    )
    checks.check_floats("logits", logits)
    if logits.ndim < 2 or logits.shape[-1] < 2:
        raise ValueError(
            f"logits must have shape [B, ..., K] with K >= 2, but has {tuple(logits.shape)}"
        )
    classes, dtype = logits.shape[-1], precision.accumulator(logits)
    if weight is not None:
        checks.check_per_class("weight", weight, classes, logits.device)
    parsed = Target.parse(target, logits, classes)
    with precision.no_autocast(logits):
        t = parsed.dense(classes, options, dtype)
        log_p = eager.log_posterior(logits.flatten(0, -2).to(dtype), "paper")
        terms = bases.resolve(base, classes, "linear").loss(log_p, t)
        shares = t if weight is None else weight.detach().to(dtype) * t
        # A class masked with a logit of -inf has an infinite term, which must not meet t = 0.
        loss = parsed.reduce((shares * torch.where(t == 0, 0, terms)).sum(1), weight, options)
    return loss.view(logits.shape[:-1]) if reduction == "none" else loss
