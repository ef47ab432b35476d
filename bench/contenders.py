"""What is timed. Each contender is a function from a Problem to an Entry."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.problem import Problem
from student_ext import MixedTarget, StudentLoss, backends, bases, precision
from student_ext.options import Options

Target = Tensor | MixedTarget


class Unavailable(Exception):
    """The contender is not installed, or does not run on this device."""


@dataclass(frozen=True)
class Entry:
    run: Callable[[Target], object]  # one forward and backward pass
    target: Target
    student: Options | None = None  # set if the result is a Student loss, and so can be checked
    tolerance: float = 0.0


Contender = Callable[[Problem], Entry]


def training_step(problem: Problem, loss_of: Callable[[Any], Tensor]) -> Callable[[Target], Tensor]:
    one = torch.ones((), device=problem.setting.device)  # else backward() spends a launch on it

    def run(target: Target) -> Tensor:
        problem.clear_gradients()
        if problem.setting.autocast:
            with problem.setting.precision():
                loss = loss_of(target)
        else:
            loss = loss_of(target)
        loss.backward(one)
        return loss.detach()

    return run


def student(problem: Problem, backend: str, target: str = "plain", **options: Any) -> Entry:
    device = problem.setting.device
    if reason := backends.why_missing(backend, device):
        raise Unavailable(reason)
    head = StudentLoss(*problem.shape[1:], backend=backend, device=device, **options)
    head.means, head.raw_dof = problem.means, problem.raw_dof
    bf16 = device == "cpu" and precision.cpu_has_bf16()
    tolerance = 1e-4 if not problem.setting.autocast else 3e-2 if bf16 else 1e-2
    run = training_step(problem, functools.partial(head, problem.features))
    return Entry(run, make_target(problem, target), head.options, tolerance)


def make_target(problem: Problem, kind: str) -> Target:
    labels = problem.labels
    if kind == "plain":
        return labels
    weights = torch.tensor([0.7, 0.3], device=labels.device).repeat(len(labels), 1)
    mixed = MixedTarget(torch.stack([labels, labels.flip(0)], 1), weights)  # as Mixup pairs rows
    if kind == "mixed":
        return mixed
    return weights.new_zeros(problem.shape[:2]).scatter_add_(1, *mixed)


def lean_student(features: Tensor, means: Tensor, raw_dof: Tensor, labels: Tensor) -> Tensor:
    """The default loss on plain labels in the fewest operations, with none of `eager`'s care."""
    n, big_l = raw_dof.square() + 0.1, math.log(features.shape[1])
    peak = torch.lgamma((n + big_l) / 2) - torch.lgamma(n / 2) - big_l / 2 * n.log()
    d = 1 - F.linear(F.normalize(features.float(), dim=1), F.normalize(means, dim=1)).float()
    labelled = labels[:, None] == torch.arange(len(n), device=n.device)
    f = torch.exp(peak - (n + big_l) / 2 * torch.log1p(torch.where(labelled, 1.1 * d, d) / n))
    v = f * f.square().sum(1, keepdim=True).rsqrt()
    losses = v.exp().sum(1).log() + torch.where(labelled, 0.05 * d - v, 0).sum(1)
    counted = labels >= 0
    return (losses * counted).sum() / counted.sum()


def _maybe_compiled(function: Callable[..., Tensor], compiled: bool) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False, fullgraph=True) if compiled else function


def lean(problem: Problem, compiled: bool) -> Entry:
    function = _maybe_compiled(lean_student, compiled)
    loss_of = functools.partial(function, problem.features, problem.means, problem.raw_dof)
    # Under autocast its cosines are bf16, which ours never are on a GPU.
    tolerance = 5e-2 if problem.setting.autocast else 1e-4
    return Entry(training_step(problem, loss_of), problem.labels, Options(), tolerance)


def linear(problem: Problem, compiled: bool) -> Entry:
    layer = nn.Linear(problem.shape.dim, problem.shape.classes, device="meta")
    layer.weight, layer.bias = problem.means, problem.bias
    function = _maybe_compiled(lambda x, labels: F.cross_entropy(layer(x), labels), compiled)
    return _plain(problem, functools.partial(function, problem.features))


def torch_chunked(problem: Problem) -> Entry:
    if not hasattr(F, "linear_cross_entropy"):
        raise Unavailable(f"torch {torch.__version__} has no linear_cross_entropy")
    x, options = problem.features, nn.LinearCrossEntropyOptions()
    return _plain(
        problem, lambda y: F.linear_cross_entropy(x, problem.means.to(x.dtype), y, options=options)
    )


def liger(problem: Problem) -> Entry:
    _need_gpu(problem)
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss()
    return _plain(problem, functools.partial(loss, problem.means, problem.features))


def cut_cross_entropy(problem: Problem) -> Entry:
    _need_gpu(problem)
    from cut_cross_entropy import linear_cross_entropy

    x = problem.features
    return _plain(problem, lambda y: linear_cross_entropy(x, problem.means.to(x.dtype), y))


def quack(problem: Problem) -> Entry:
    _need_gpu(problem)
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return _plain(
        problem, functools.partial(chunked_linear_cross_entropy, problem.features, problem.means)
    )


def floor(problem: Problem) -> Entry:
    """The three matrix products, into buffers that exist already."""
    x = problem.features.detach()
    w = problem.means.detach().to(x.dtype)
    cos, dx, dw = x @ w.T, torch.empty_like(x), torch.empty_like(w)

    def run(_: Target) -> None:
        torch.mm(x, w.T, out=cos)
        torch.mm(cos, w, out=dx)
        torch.mm(cos.T, x, out=dw)

    return Entry(run, problem.labels)


def _plain(problem: Problem, loss_of: Callable[[Tensor], Tensor]) -> Entry:
    return Entry(training_step(problem, loss_of), problem.labels)


def _need_gpu(problem: Problem) -> None:
    if problem.setting.device != "cuda":
        raise Unavailable("needs a GPU")


# In each table the first is the baseline.
HEADS: dict[str, Contender] = {
    "linear": functools.partial(linear, compiled=False),
    "native": functools.partial(student, backend="native"),
    "triton": functools.partial(student, backend="triton"),
    "eager": functools.partial(student, backend="eager"),
    "lean": functools.partial(lean, compiled=False),
    "lean-compiled": functools.partial(lean, compiled=True),
    "linear-compiled": functools.partial(linear, compiled=True),
    "torch-chunked": torch_chunked,
    "liger": liger,
    "cut-cross-entropy": cut_cross_entropy,
    "quack": quack,
    "floor": floor,
}


def variants(backend: str) -> dict[str, Contender]:
    """One backend under every base loss and kind of target."""
    settings: dict[str, dict[str, Any]] = {name: {"base": name} for name in bases.NAMES}
    settings |= {kind: {"target": kind} for kind in ("mixed", "dense")}
    settings["smoothing"] = {"label_smoothing": 0.1}
    return {
        name: functools.partial(student, backend=backend, **options)
        for name, options in settings.items()
    }
