"""From the public options to calls of a fused backend."""

from typing import NamedTuple

import torch
from torch import Tensor

from student_ext import bases, precision, predict
from student_ext.backends import interface, ops
from student_ext.backends.interface import Inputs, Spec
from student_ext.options import REDUCTIONS, Options
from student_ext.regularizers import Confidence
from student_ext.targets import Target


class Classes(NamedTuple):
    means: Tensor  # [K, D]
    dof: Tensor  # [K]
    raw: bool  # dof is the head's r; the kernels derive n, which saves launches both ways
    weight: Tensor | None  # [K], in the accumulator's dtype

    def n(self, options: Options) -> Tensor:
        if not self.raw:
            return self.dof
        return options.dof_from(self.dof.to(precision.accumulator(self.dof)))


class Passes:
    """What takes more than the loss's own pass. A sharded head overrides the last three methods."""

    def __init__(self, features: Tensor, classes: Classes, options: Options) -> None:
        self.features, self.classes, self.options = features, classes, options

    def loss(self, backend: str, target: Target) -> Tensor:
        options, regularizer = self.options, self.options.regularizer
        inputs, spec = self.describe(target, options)
        if regularizer is None:
            return self.run(backend, inputs, spec)
        spec = spec._replace(reduction=0, workspace=spec.workspace // 2)  # two passes keep cosines
        if isinstance(regularizer, Confidence):
            labels = target.strongest(options.ignore_index)
            second, plain = margin_free(inputs, spec, labels, interface.CONFIDENCE)
            extra = self.run(backend, second, plain._replace(a=float(regularizer.threshold)))
        else:
            # The warm-up term is cross-entropy towards the runner-up, times a constant.
            p, top = self.topk(2, 1.0)
            alpha = (regularizer.threshold - p[:, 1] / p[:, 0]).clamp(min=0)
            second, plain = margin_free(inputs, spec, top[:, 1], bases.FUSED.index(bases.CE))
            extra = alpha * self.run(backend, second, plain._replace(ignore_index=-1))
        losses = self.run(backend, inputs, spec) + regularizer.weight * extra
        return target.reduce(losses, self.classes.weight, options)

    def label_rank(self, backend: str, labels: Tensor) -> Tensor:
        own = self.options
        plain = Options(form=own.form, ignore_index=own.ignore_index, workspace=own.workspace)
        inputs, spec = self.describe(Target(labels, None), plain)
        return self.run(backend, *margin_free(inputs, spec, labels, interface.RANK)).long()

    def topk(self, k: int, temperature: Tensor | float) -> tuple[Tensor, Tensor]:
        means, dof = self.classes.means, self.classes.n(self.options)
        return predict.topk(self.features, means, dof, k, self.options, temperature)

    def describe(self, target: Target, options: Options) -> tuple[Inputs, Spec]:
        return describe(self.features, self.classes, target, options, self.classes.means.shape[0])

    def run(self, backend: str, inputs: Inputs, spec: Spec) -> Tensor:
        return ops.run(backend, inputs, spec)


def describe(
    features: Tensor, classes: Classes, target: Target, options: Options, num_classes: int
) -> tuple[Inputs, Spec]:
    """The loss without its regulariser, as the kernels take it."""
    means, dof, raw, class_weight = classes
    labels, weights = target
    wide = precision.accumulator(features, means, dof)
    if labels is not None and weights is not None:
        weights = weights.to(wide)
    base = options.base_for(num_classes)
    term = bases.FUSED.index(type(base))
    inputs = Inputs(
        features.contiguous(),
        means.contiguous(),
        (dof if dof.dtype == wide else dof.to(wide)).contiguous(),
        None if labels is None else labels.contiguous(),
        None if weights is None else weights.contiguous(),
        None if class_weight is None else class_weight.contiguous(),
        bases.JNPL.uniforms(features) if term == interface.JNPL else None,
    )
    bounded = options.form == "bounded"
    raw_rule = interface.DOF_SQUARE if bounded else interface.DOF_ABS
    trains = features.requires_grad or means.requires_grad or dof.requires_grad
    a, b = base.weights()
    spec = Spec(
        term=term,
        bounded=int(bounded),
        dof_rule=raw_rule if raw else interface.DOF_ITSELF,
        reduction=REDUCTIONS.index(options.reduction),
        ignore_index=int(options.ignore_index),
        half=int(wide == torch.float32 and precision.wants_half(features)),
        keep=int(trains and torch.is_grad_enabled()),
        workspace=int(options.workspace),
        a=float(a),
        b=float(b),
        scale=options.scale,
        margin=float(options.margin),
        center_weight=float(options.center_weight),
        smoothing=float(options.label_smoothing),
    )
    return inputs, spec


def margin_free(inputs: Inputs, spec: Spec, labels: Tensor, term: int) -> tuple[Inputs, Spec]:
    """A pass over softmax(z) with plain `labels`, which gives one value for each row."""
    return (
        Inputs(inputs.features, inputs.means, inputs.dof, labels.contiguous(), None, None, None),
        spec._replace(
            term=term, bounded=0, reduction=0, margin=0.0, center_weight=0.0, smoothing=0.0
        ),
    )
