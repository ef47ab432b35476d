"""The loss and the predictions of checked input, as passes of one backend over the classes."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from student_ext import torch_private
from student_ext.backends import autograd, choice, interface, ops
from student_ext.backends.interface import INTEGERS, Inputs, Shard, Spec, readable
from student_ext.loss import bases, eager, logits, precision, sampling
from student_ext.loss.classes import Classes
from student_ext.loss.logits import Best
from student_ext.loss.options import REDUCTIONS, Constants, Options
from student_ext.loss.regularizers import Confidence, Regularizer, confidence
from student_ext.loss.rivals import with_rivals
from student_ext.loss.targets import Target

Loss = Callable[[Tensor, Classes, Target], Tensor]  # of the features, as in Passes
_LINKS = {"paper": interface.SOFTMAX, "bounded": interface.BOUNDED, "tempered": interface.TEMPERED}
_CONSTANTS = [name for name in Spec._fields[INTEGERS:] if name in Constants._fields]


@dataclass(slots=True)
class Passes:
    """Under a shard, `features` are all ranks', and `classes` this rank's means and dof."""

    features: Tensor  # [B, D]
    classes: Classes
    options: Options
    half: bool  # whether the products may take half-precision operands
    shard: Shard | None = None

    @property
    def backend(self) -> str:
        return choice.choose(self.options, self.features)

    @property
    def first(self) -> int:
        return self.shard.offset if self.shard else 0

    @property
    def workspace(self) -> int:
        """The loss's. On a GPU it is large, as a step saves a product if its B x K numbers fit."""
        if self.options.workspace is None and self.features.is_cuda:
            return _gpu_memory(self.features.device.index) // 4
        return self.options.room

    def loss(self, target: Target) -> Tensor:
        return self.plan()(self.features, self.classes, target)

    def plan(self) -> Loss:
        """The loss of any tensors that differ from these in their values alone. It holds none."""
        options, backend = self.options, self.backend
        if options.regularizer is not None:
            room = -(-self.workspace // 2)  # two passes keep cosines
            rows = replace(options, reduction="none", regularizer=None, workspace=room)
            part = replace(self, options=rows)
            added = part.predictor().plan_regularizer(backend, options.regularizer)
            return functools.partial(_regularized, options, part.plan(), added)
        if backend == "eager":
            return functools.partial(eager.student_loss, options=options)
        again = functools.partial(_eager_loss, options, self.classes.raw, self.classes.total)
        return self._fused(backend, self.spec(), again)

    def sampled_loss(
        self, target: Target, training: bool, sparse: bool, rivals: Tensor | None
    ) -> Tensor:
        """The loss over the classes that a training step draws, with sparse gradients if asked."""
        classes, options, first = self.classes, self.options, self.first
        draw = sampling.plan(self.features, classes, first, target, options) if training else None
        if draw is None:
            every = torch.arange(len(classes.dof), device=classes.dof.device) if sparse else None
            classes = classes if every is None else sampling.gather(classes, every, sparse)
            return replace(self, classes=classes).loss(target)
        backend, key = self.backend, sampling.new_key(classes.dof.device)
        by_torch = backend == "eager" or torch.compiler.is_compiling()
        drawer: Any = sampling if by_torch else choice.kernels(backend)
        assert target.labels is not None
        wanted = with_rivals(target.labels, rivals, draw.count)
        given = wanted, key, _as(classes.tally, torch.float64)
        rows, prior, labels = drawer.draw(*(given if by_torch else readable(*given)), draw)
        weight = None if classes.weight is None else classes.weight[rows + first]
        classes = sampling.gather(classes, rows, sparse)
        classes = classes._replace(weight=weight, prior=prior, tally=None)
        options = replace(options, ignore_index=sampling.IGNORED)
        part = replace(self, classes=classes, options=options)
        return part.loss(Target(labels[0].view_as(target.labels), target.weights))

    def predictor(self) -> "Predictor":
        plain = replace(
            self.options, base="ce", margin=0, center_weight=0, label_smoothing=0, reduction="none"
        )
        classes = self.classes._replace(weight=None)
        return Predictor(self.features, classes, plain, self.half, self.shard)

    def spec(self) -> Spec:
        """The options, without the regulariser, as the kernels take them."""
        options, classes = self.options, self.classes
        leaves = self.features, classes.means, classes.dof
        base, constants = options.base_for(classes.total), classes.constants(options)
        assert isinstance(base, bases.Fused)
        a, b = base.weights()
        raw_rule = interface.DOF_ABS if options.form == "paper" else interface.DOF_SQUARE
        return Spec(
            term=bases.FUSED.index(type(base)),
            link=_LINKS[options.form],
            dof_rule=raw_rule if classes.raw else interface.DOF_ITSELF,
            reduction=REDUCTIONS.index(options.reduction),
            ignore_index=int(options.ignore_index),
            half=int(self.half and precision.accumulator(*leaves) == torch.float32),
            keep=int(torch.is_grad_enabled() and any(leaf.requires_grad for leaf in leaves)),
            workspace=int(self.workspace),
            centred=1 if constants.centred else 0,
            a=float(a),
            b=float(b),
            smoothing=float(options.label_smoothing),
            **{name: float(getattr(constants, name)) for name in _CONSTANTS},
        )

    def _fused(self, backend: str, spec: Spec, again: Callable[[Inputs], Tensor] | None) -> Loss:
        shard, falls_back = self.shard, self.options.backend == "auto" and not self.shard
        if not shard and torch_private.is_traced():
            run = functools.partial(ops.run, backend, spec)
        else:
            call = autograd.Call(backend, spec.for_kernels(), shard, again if falls_back else None)
            run = functools.partial(autograd.run, call)
        return lambda x, classes, target: run(inputs_of(x, classes, target, spec, shard))


class Predictor(Passes):
    """Passes over the logits of predictions. Its options have nothing that only the loss has."""

    def label_rank(self, labels: Tensor) -> Tensor:
        if (backend := self.backend) == "eager":
            return logits.label_rank(self.features, self.classes, self.options, labels)
        rank = self._fused(backend, self.softmax_spec(interface.RANK), None)
        return rank(self.features, self.classes, Target(labels, None)).long()

    def topk(self, k: int, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """Call it under no_grad. It takes the classes in runs that fit the workspace."""
        count, dim = self.classes.means.shape
        # Kernels hold a few numbers for each class, and may copy its mean.
        step = max(k, self.options.room // (16 * (dim + 8)))
        runs = (self._best(at, at + step, k, temperature) for at in range(0, count, step))
        z, top, log_sum = functools.reduce(lambda a, b: a.merged(b, k), runs)
        if self.shard:
            ranks = map(self.shard.gather, (z, top + self.first, log_sum))
            z, top, log_sum = functools.reduce(lambda a, b: a.merged(b, k), map(Best, *ranks))
        return (z - log_sum[:, None]).exp(), top

    def plan_regularizer(self, backend: str, term: Regularizer) -> Callable[..., Tensor]:
        """Each row's regulariser, from the features, the classes without a prior, and labels."""
        options, half, shard = self.options, self.half, self.shard
        if isinstance(term, Confidence):
            spec = self.softmax_spec(interface.CONFIDENCE)._replace(a=float(term.threshold))
        else:  # cross-entropy towards the runner-up, times a constant
            spec = self.softmax_spec(interface.CE)._replace(ignore_index=-1)
        again = functools.partial(_eager_regularizer, options, self.classes.raw, spec)
        fused = self._fused(backend, spec, again)

        def added(x: Tensor, classes: Classes, labels: Tensor) -> Tensor:
            if backend == "eager":
                labels = labels.masked_fill(labels == options.ignore_index, 0)
                return term(logits.logits(x, classes, options), labels)
            if isinstance(term, Confidence):
                return term.weight * fused(x, classes, Target(labels, None))
            with torch.no_grad():
                p, top = Predictor(x, classes, options, half, shard).topk(2, x.new_ones(()))
            factor = (term.threshold - p[:, 1] / p[:, 0]).clamp(min=0)
            return term.weight * factor * fused(x, classes, Target(top[:, 1], None))

        return added

    def softmax_spec(self, term: int) -> Spec:
        """A pass over the softmax of the predictions' logits."""
        order = self.classes.constants(self.options).sharpness
        return self.spec()._replace(term=term, link=interface.SOFTMAX, order=order, robustness=0.0)

    def _best(self, first: int, stop: int, k: int, temperature: Tensor) -> Best:
        features, wide = self.features, precision.accumulator(self.features, *self.classes[:2])
        whole, run = self.classes.held(self.first), slice(first, stop)
        prior = whole.shares(wide, run) if whole.has_prior else None
        classes = Classes(whole.means[run], whole.dof[run], whole.raw, None, whole.total, prior)
        found, own = None, min(k, classes.dof.shape[0])
        if (backend := self.backend) != "eager" and not torch_private.is_traced():
            none = features.new_empty(features.shape[0], 0)
            spec = self.softmax_spec(interface.BEST)._replace(half=0)
            inputs = inputs_of(features, classes, Target(none.long(), none), spec, None)
            given = Inputs(*readable(*inputs)), spec, temperature.to(features.device, wide), own
            found = choice.kernels(backend).best(*given)
        z, top, log_sum = found or logits.best(features, classes, self.options, temperature, own)
        padding = 0, k - own  # so that all ranks send one shape
        return Best(F.pad(z, padding, value=-math.inf), F.pad(top + first, padding), log_sum)


def _regularized(
    options: Options, loss: Loss, added: Any, x: Tensor, classes: Classes, target: Target
) -> Tensor:
    losses, ignored = loss(x, classes, target), options.ignore_index
    x, labels = target.without_ignored(x, ignored), target.strongest(ignored)
    losses = losses + added(x, classes._replace(weight=None, prior=None, tally=None), labels)
    return target.reduce(losses, classes.weight, options)


def inputs_of(
    features: Tensor, classes: Classes, target: Target, spec: Spec, shard: Shard | None
) -> Inputs:
    """A call's tensors as the kernels take them."""
    means, dof, _, weight, _, prior, tally = classes.held(shard.offset if shard else 0)
    (labels, weights), wide = target, precision.accumulator(features, means, dof)
    uniforms = bases.JNPL.uniforms(features) if spec.term == interface.JNPL else None
    if shard and uniforms is not None:
        uniforms = shard.gather(uniforms)[0]
    if labels is not None:
        weights = _as(weights, wide)
    per_class = _as(weight, wide), uniforms, _as(prior, wide), _as(tally, torch.float64)
    return Inputs(features, means, _as(dof, wide), labels, weights, *per_class)


@torch_private.constant
def _gpu_memory(index: int) -> int:
    return torch.cuda.get_device_properties(index).total_memory


def _as(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def _eager_loss(options: Options, raw: bool, total: int, inputs: Inputs) -> Tensor:
    features, means, dof, labels, weights, weight, uniforms, prior, tally = inputs
    classes = Classes(means, dof, raw, weight, total, prior, tally)
    return eager.student_loss(features, classes, Target(labels, weights), options, uniforms)


def _eager_regularizer(options: Options, raw: bool, spec: Spec, inputs: Any) -> Tensor:
    features, means, dof, labels = inputs[:4]
    z = logits.logits(features, Classes(means, dof, raw, None, len(means)), options)
    if spec.term == interface.CE:
        return F.cross_entropy(z, labels, reduction="none")
    return confidence(z, labels, spec.a, spec.ignore_index)
