"""The loss and the predictions of checked input, as passes of one backend over the classes."""

import dataclasses
import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from student_ext import torch_private
from student_ext.backends import autograd, choice, interface, ops
from student_ext.backends.autograd import Eager
from student_ext.backends.interface import Inputs, Shard, Spec, for_kernels, readable
from student_ext.loss import bases, checks, eager, logits, precision, sampling, tempered
from student_ext.loss.classes import Classes
from student_ext.loss.logits import Best
from student_ext.loss.options import REDUCTIONS, Options
from student_ext.loss.regularizers import Confidence, Regularizer, confidence
from student_ext.loss.rivals import with_rivals
from student_ext.loss.targets import Target

_LINKS = {"paper": interface.SOFTMAX, "bounded": interface.BOUNDED, "tempered": interface.TEMPERED}


@dataclasses.dataclass(slots=True)
class Passes:
    """Under a shard, `features` are all ranks', and `classes` this rank's means and dof."""

    features: Tensor  # [B, D]
    classes: Classes
    options: Options
    half: bool  # whether the products may take half-precision operands
    shard: Shard | None = None

    @property
    def workspace(self) -> int:
        """The loss's. On a GPU it is large, as a step saves a product if its B x K numbers fit."""
        if self.options.workspace is None and self.features.is_cuda:
            return _gpu_memory(self.features.device.index) // 4
        return self.options.room

    def loss(self, target: Target) -> Tensor:
        options, backend = self.options, choice.choose(self.options, self.features)
        if options.regularizer is not None:
            rows = dataclasses.replace(  # two passes keep cosines
                options, reduction="none", regularizer=None, workspace=-(-self.workspace // 2)
            )
            part = dataclasses.replace(self, options=rows)
            losses = part.loss(target) + part._regularize(backend, options.regularizer, target)
            return target.reduce(losses, self.classes.weight, options)
        if backend == "eager":
            return eager.student_loss(self.features, self.classes, target, options)
        again = functools.partial(_eager_loss, options, self.classes.raw, self.classes.total)
        return self._run(backend, *self.describe(target), again)

    def sampled_loss(
        self, target: Target, training: bool, sparse: bool, rivals: Tensor | None
    ) -> Tensor:
        """The loss over the classes that a training step draws, with sparse gradients if asked."""
        classes, options, first = self.classes, self.options, self.shard.offset if self.shard else 0
        draw = sampling.plan(self.features, classes, first, target, options) if training else None
        if draw is None:
            every = torch.arange(len(classes.dof), device=classes.dof.device) if sparse else None
            classes = classes if every is None else sampling.gather(classes, every, sparse)
            return dataclasses.replace(self, classes=classes).loss(target)
        backend, key = choice.choose(options, self.features), sampling.new_key(classes.dof.device)
        by_torch = backend == "eager" or torch.compiler.is_compiling()
        drawer: Any = sampling if by_torch else choice.kernels(backend)
        assert target.labels is not None
        wanted = with_rivals(target.labels, rivals, draw.count)
        given = wanted, key, _as(classes.tally, torch.float64)
        rows, prior, labels = drawer.draw(*(given if by_torch else readable(*given)), draw)
        weight = None if classes.weight is None else classes.weight[rows + first]
        classes = sampling.gather(classes, rows, sparse)
        classes = classes._replace(weight=weight, prior=prior, tally=None)
        options = dataclasses.replace(options, ignore_index=sampling.IGNORED)
        part = dataclasses.replace(self, classes=classes, options=options)
        return part.loss(Target(labels[0].view_as(target.labels), target.weights))

    def label_rank(self, labels: Tensor) -> Tensor:
        backend, ignore_index = self._predicting_backend(), self.options.ignore_index
        if backend != "eager":
            return self._run(backend, *self._on_logits(Target(labels, None), interface.RANK)).long()
        labels, ignored = checks.known_labels(labels, self.classes.total, ignore_index)
        rank = logits.label_rank(self.features, self.classes, self.options, labels)
        return rank.masked_fill(ignored, 0)

    def topk(self, k: int, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Call it under no_grad. It takes the classes in runs that fit the workspace."""
        backend, (held, dim) = self._predicting_backend(), self.classes.means.shape
        # Kernels hold a few numbers for each class, and may copy its mean.
        step = max(k, self.options.room // (16 * (dim + 8)))
        runs = (self._best(backend, at, at + step, k, temperature) for at in range(0, held, step))
        z, top, log_sum = functools.reduce(lambda a, b: a.merged(b, k), runs)
        if self.shard:
            ranks = map(self.shard.gather, (z, top + self.shard.offset, log_sum))
            z, top, log_sum = functools.reduce(lambda a, b: a.merged(b, k), map(Best, *ranks))
        return (z - log_sum[:, None]).exp(), top

    def _best(self, backend: str, first: int, stop: int, k: int, temperature: Tensor) -> Best:
        features, whole, run = self.features, self.held_classes(), slice(first, stop)
        wide = precision.accumulator(features, whole.means, whole.dof)
        prior = whole.shares(wide, run) if whole.has_prior else None
        classes = whole._replace(
            means=whole.means[run], dof=whole.dof[run], prior=prior, tally=None
        )
        found, own = None, min(k, classes.dof.shape[0])
        if backend != "eager" and not torch_private.is_traced():
            none = features.new_empty(features.shape[0], 0)
            passes = Passes(features, classes, self.options, half=False)
            inputs, spec = passes._on_logits(Target(none.long(), none), interface.BEST)
            given = Inputs(*readable(*inputs)), spec, temperature.to(features.device, wide), own
            found = choice.kernels(backend).best(*given)
        z, top, log_sum = found or logits.best(features, classes, self.options, temperature, own)
        padding = 0, k - own  # so that all ranks send one shape
        return Best(F.pad(z, padding, value=-math.inf), F.pad(top + first, padding), log_sum)

    def describe(self, target: Target) -> tuple[Inputs, Spec]:
        """The loss without its regulariser, as the kernels take it."""
        features, (labels, weights) = self.features, target
        means, dof, raw, weight, total, prior, tally = self.held_classes()
        wide = precision.accumulator(features, means, dof)
        keep = torch.is_grad_enabled() and (
            features.requires_grad or means.requires_grad or dof.requires_grad
        )
        make = make_spec if torch.compiler.is_dynamo_compiling() else _cached_spec
        half = self.half and wide == torch.float32
        spec = make(self.options, total, means.shape[1], raw, half, keep, self.workspace)
        uniforms = bases.JNPL.uniforms(features) if spec.term == interface.JNPL else None
        if self.shard and uniforms is not None:
            uniforms = self.shard.gather(uniforms)[0]
        if labels is not None:
            weights = _as(weights, wide)
        per_class = _as(weight, wide), uniforms, _as(prior, wide), _as(tally, torch.float64)
        return Inputs(features, means, _as(dof, wide), labels, weights, *per_class), spec

    def held_classes(self) -> Classes:
        """`classes`, with the class weights and the prior of those alone that this rank holds."""
        classes = self.classes
        if not self.shard or classes.prior is not None:  # a draw has picked them
            return classes
        own = slice(self.shard.offset, self.shard.offset + classes.dof.shape[0])
        weight = None if classes.weight is None else classes.weight[own]
        prior = None if classes.tally is None else tempered.prior(classes.tally, own)
        return classes._replace(weight=weight, prior=prior, tally=None)

    def _regularize(self, backend: str, term: Regularizer, target: Target) -> Tensor:
        """Each row's regulariser, on the logits without margin or prior."""
        options, classes = self.options, self.classes._replace(prior=None, tally=None)
        features = target.without_ignored(self.features, options.ignore_index)
        labels = target.strongest(options.ignore_index)
        if backend == "eager":
            labels = labels.masked_fill(labels == options.ignore_index, 0)
            return term(logits.logits(features, classes, options), labels)
        passes = dataclasses.replace(self, features=features, classes=classes)
        if isinstance(term, Confidence):
            inputs, spec = passes._on_logits(Target(labels, None), interface.CONFIDENCE)
            spec, factor = spec._replace(a=float(term.threshold)), features.new_ones(())
        else:  # cross-entropy towards the runner-up, times a constant
            with torch.no_grad():
                p, top = passes.topk(2, features.new_ones(()))
            inputs, spec = passes._on_logits(Target(top[:, 1], None), interface.CE)
            spec = spec._replace(ignore_index=-1)
            factor = (term.threshold - p[:, 1] / p[:, 0]).clamp(min=0)
        again = functools.partial(_eager_regularizer, options, classes.raw, classes.total, spec)
        return term.weight * (factor * self._run(backend, inputs, spec, again))

    def _predicting_backend(self) -> str:
        return choice.choose(dataclasses.replace(self.options, base="ce"), self.features)

    def _on_logits(self, target: Target, term: int) -> tuple[Inputs, Spec]:
        """A pass over the softmax of the predictions' logits, which gives a value for each row."""
        options = dataclasses.replace(
            self.options, base="ce", margin=0, center_weight=0, label_smoothing=0, reduction="none"
        )
        passes = dataclasses.replace(self, classes=self.classes._replace(weight=None))
        inputs, spec = dataclasses.replace(passes, options=options).describe(target)
        order = self.classes.constants(options).sharpness
        return inputs, spec._replace(term=term, link=interface.SOFTMAX, order=order, robustness=0.0)

    def _run(self, backend: str, inputs: Inputs, spec: Spec, again: Eager = None) -> Tensor:
        if not self.shard and torch_private.is_traced():
            return ops.run(backend, inputs, spec)
        falls_back = self.options.backend == "auto" and not self.shard
        return autograd.run(backend, inputs, spec, self.shard, again if falls_back else None)


def make_spec(
    options: Options, total: int, dim: int, raw: bool, half: bool, keep: bool, workspace: int
) -> Spec:
    base, constants = options.base_for(total), options.constants(total, dim)
    assert isinstance(base, bases.Fused)
    a, b = base.weights()
    raw_rule = interface.DOF_ABS if options.form == "paper" else interface.DOF_SQUARE
    return Spec(
        term=bases.FUSED.index(type(base)),
        link=_LINKS[options.form],
        dof_rule=raw_rule if raw else interface.DOF_ITSELF,
        reduction=REDUCTIONS.index(options.reduction),
        ignore_index=int(options.ignore_index),
        half=int(half),
        keep=int(keep),
        workspace=int(workspace),
        centred=1 if constants.centred else 0,
        a=float(a),
        b=float(b),
        scale=options.scale,
        margin=float(constants.margin),
        center_weight=float(constants.center_weight),
        smoothing=float(options.label_smoothing),
        order=constants.order,
        robustness=float(constants.robustness),
        least_dof=constants.least_dof,
        shortest=constants.shortest,
    )


@functools.lru_cache(maxsize=256)
def _cached_spec(*arguments: Any) -> Spec:
    return for_kernels(make_spec(*arguments))


@torch_private.constant
def _gpu_memory(index: int) -> int:
    return torch.cuda.get_device_properties(index).total_memory


def _as(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _eager_loss(options: Options, raw: bool, total: int, inputs: Inputs) -> Tensor:
    features, means, dof, labels, weights, weight, uniforms, prior, tally = inputs
    classes = Classes(means, dof, raw, weight, total, prior, tally)
    return eager.student_loss(features, classes, Target(labels, weights), options, uniforms)


def _eager_regularizer(
    options: Options, raw: bool, total: int, spec: Spec, inputs: Inputs
) -> Tensor:
    assert inputs.labels is not None
    z = logits.logits(inputs.features, Classes(*inputs[1:3], raw, None, total), options)
    if spec.term == interface.CE:
        return F.cross_entropy(z, inputs.labels, reduction="none")
    return confidence(z, inputs.labels, spec.a, spec.ignore_index)
