"""From a user's tensors to their loss, for both the module and the function.

The checks and the choice of a backend would outlast a small head's arithmetic. They depend on no
tensor's values, so they are done once for each signature, and leave a `Loss` that is remembered.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from student_ext import torch_private
from student_ext.backends.passes import Loss, Passes
from student_ext.loss import checks, precision
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.regularizers import Confidence, WarmupConfidence
from student_ext.loss.targets import MixedTarget, Target

_MOST_PLANS = 256
_PLANS: dict[tuple[Any, ...], Loss] = {}
_REGULARIZERS = type(None), Confidence, WarmupConfidence
_kind = operator.attrgetter("shape", "dtype", "device", "requires_grad")


def loss(features: Tensor, classes: Classes, target: Any, options: Options) -> Tensor:
    planned = _plan(features, classes, target, options)
    result = planned(checks.as_rows(features), classes, Target.of(target))
    return result.view(features.shape[:-1]) if options.reduction == "none" else result


def checked(features: Tensor, classes: Classes, target: Any, options: Options) -> Passes:
    """`classes` are those of a whole head, with a tally or no prior."""
    classes.check(classes.total)
    rows = checks.checked_rows(features, classes.means)
    Target.check(target, features, classes.total)
    return Passes(rows, classes, options, precision.wants_half(features))


def _plan(features: Tensor, classes: Classes, target: Any, options: Options) -> Loss:
    # A tracer gets a plan of its own. A user's object may hold a model, or compare in its own way.
    is_custom = options.has_custom_base or type(options.regularizer) not in _REGULARIZERS
    if is_custom or torch_private.is_watched():
        return checked(features, classes, target, options).plan()
    means, dof, raw, weight, total, _, tally = classes
    parts = target if isinstance(target, MixedTarget) else (target,)
    tensors = features, means, dof, weight, tally, *parts
    kinds = [_kind(t) if isinstance(t, Tensor) else type(t) for t in tensors]
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled(), torch.is_autocast_enabled("cpu")
    if not (planned := _PLANS.get(signature := (options, raw, total, *kinds, *modes))):
        if len(_PLANS) >= _MOST_PLANS:
            _PLANS.clear()
        planned = _PLANS[signature] = checked(features, classes, target, options).plan()
    return planned
