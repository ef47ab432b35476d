"""Inputs for the loss, and their comparison with the float64 oracle."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from student_ext import MixedTarget, bases, student_loss
from student_ext.backends.passes import inputs_of
from tests import oracle

FORMS = ("bounded", "paper", "tempered")
TARGETS = ("plain", "mixed", "dense")
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 1e-2}


class Engine(NamedTuple):
    backend: str
    device: str
    calls: list

    @property
    def interpreted(self):
        return (self.backend, self.device) == ("triton", "cpu")


class Result(NamedTuple):
    loss: torch.Tensor
    features: torch.Tensor
    means: torch.Tensor
    dof: torch.Tensor


@dataclass(frozen=True)
class Case:
    features: torch.Tensor
    means: torch.Tensor
    dof: torch.Tensor
    target: torch.Tensor | MixedTarget

    def to(self, device):
        return Case(*(move(value, device) for value in vars(self).values()))

    def cast(self, features, means=None):
        means = means or (torch.float64 if features == torch.float64 else torch.float32)
        return Case(
            self.features.to(features), self.means.to(means), self.dof.to(means), self.target
        )

    def but(self, **changes):
        return replace(self, **changes)

    def leaves(self):
        return [value.detach().requires_grad_() for value in (self.features, self.means, self.dof)]


def move(value, device):
    if isinstance(value, MixedTarget):
        return MixedTarget(*(part.to(device) for part in value))
    return value.to(device) if isinstance(value, torch.Tensor) else value


def describe(passes, target):
    """What a backend is given for this loss."""
    spec = passes.spec().for_kernels()
    return inputs_of(passes.features, passes.classes, target, spec, passes.shard), spec


def make_case(rows=9, classes=21, dim=24, target="plain", spread=0.8, wrong=0.3, ignored=0, seed=0):
    """As in training: rows lie `spread` away from a mean, and some carry another label."""
    generator = torch.Generator().manual_seed(seed)

    def rand(*shape):
        return torch.rand(shape, generator=generator)

    def classes_like(*shape):
        return torch.randint(classes, shape, generator=generator)

    means = torch.randn(classes, dim, generator=generator) * (0.5 + rand(classes, 1))
    truth = classes_like(rows)
    noise = torch.randn(rows, dim, generator=generator) * spread / dim**0.5
    features = (oracle.unit(means[truth]) + noise) * (1 + 4 * rand(rows, 1))
    labels = torch.where(rand(rows) < wrong, classes_like(rows), truth)
    dof = 0.1 + rand(classes) ** 2
    if target == "dense":
        soft = rand(rows, classes) ** 8
        one_hot = torch.nn.functional.one_hot(labels, classes)
        return Case(features, means, dof, 0.6 * one_hot + 0.4 * soft / soft.sum(1, keepdim=True))
    labels[:ignored] = -100
    if target == "plain":
        return Case(features, means, dof, labels)
    slots = torch.cat([labels[:, None], classes_like(rows, 2)], 1)
    slots[::3, 2] = slots[::3, 0]  # equal labels merge
    slots[1::4, 1] = -100
    slots[:ignored] = -100
    return Case(features, means, dof, MixedTarget(slots, 0.1 + rand(rows, 3) / 2))


def upstream_for(loss):
    weights = torch.rand(loss.shape, generator=torch.Generator().manual_seed(1)) + 0.5
    return weights.to(loss)


def run(engine, case, **options):
    """The loss and its gradients, under a random upstream gradient, from exactly this engine."""
    case, calls = case.to(engine.device), len(engine.calls)
    options = {name: move(value, engine.device) for name, value in options.items()}
    leaves = case.leaves()
    torch.manual_seed(7)
    loss = student_loss(*leaves, case.target, backend=engine.backend, **options)
    assert len(engine.calls) > calls, "the backend did not run"
    return Result(loss.detach(), *torch.autograd.grad(loss, leaves, upstream_for(loss)))


def expect(case, device="cpu", **options):
    torch.manual_seed(7)
    uniforms = bases.JNPL.uniforms(case.features.to(device)).cpu()
    case = case.to("cpu")
    options = {name: move(value, "cpu") for name, value in options.items()}
    leaves = case.cast(torch.float64).leaves()
    loss = oracle.loss(*leaves, case.target, uniforms, **options)
    return Result(loss.detach(), *torch.autograd.grad(loss, leaves, upstream_for(loss)))


def error(got, want):
    """|got - want| / |want|. NaN, and anything but zero where zero is wanted, give inf."""
    assert got.shape == want.shape
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    difference = (got - want).norm()
    return 0.0 if difference == 0 else (difference / want.norm()).nan_to_num(torch.inf).item()


def errors(got, want, case):
    found = {name: error(a, b) for name, a, b in zip(Result._fields, got, want, strict=True)}
    # The labelled means' gradients are so much larger that they would hide the others.
    t, _ = oracle.dense(move(case.target, "cpu"), len(case.means), -100)
    unlabelled = t.sum(0) == 0
    found["unlabelled means"] = error(got.means.cpu()[unlabelled], want.means[unlabelled])
    return found


def check(engine, case, tolerance=None, **options):
    got = run(engine, case, **options)
    found = errors(got, expect(case, engine.device, **options), case)
    assert max(found.values()) <= (tolerance or TOLERANCE[case.features.dtype]), found
    return got
