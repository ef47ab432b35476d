"""What a contender is, and those that make one forward and backward pass of a head."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.problem import Problem, Setting, Shape
from student_ext import MixedTarget, StudentLoss, bases, student_loss
from student_ext.loss import precision, tempered
from student_ext.loss.options import Constants

Target = Tensor | MixedTarget


class Unavailable(Exception):
    """The contender is not installed, or does not run on this device."""


@dataclass(frozen=True)
class Entry:
    run: Callable[[Target], object]  # one step
    target: Target
    head: StudentLoss | None = None  # whose loss the result is, if that can be checked
    tolerance: float = 0.0
    note: str = ""  # its settings, for the table
    capturable: bool = True  # in a CUDA graph
    parts: dict[str, Callable[[], object]] = field(default_factory=dict)  # names for its kernels

    def step(self) -> object:
        return self.run(self.target)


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


def student_head(problem: Problem, backend: str, **options: Any) -> StudentLoss:
    device = problem.setting.device
    head = StudentLoss(*problem.shape[1:], backend=backend, device=device, **options)
    head.means, head.raw_dof, head.counts = problem.means, problem.raw_dof, problem.counts
    return head


def student(problem: Problem, backend: str, target: str = "plain", **options: Any) -> Entry:
    device, head = problem.setting.device, student_head(problem, backend, **options)
    bf16 = device == "cpu" and precision.cpu_has_bf16()
    tolerance = 1e-4 if not problem.setting.autocast else 3e-2 if bf16 else 1e-2
    run = training_step(problem, functools.partial(head, problem.features))
    return Entry(run, make_target(problem, target), head, tolerance)


def function(problem: Problem, backend: str) -> Entry:
    """`student_loss`, with n as a leaf."""
    dof = student_head(problem, backend).dof.detach().requires_grad_()

    def loss_of(labels: Tensor) -> Tensor:
        dof.grad = None
        return student_loss(problem.features, problem.means, dof, labels, backend=backend)

    return plain(problem, loss_of)


def make_target(problem: Problem, kind: str) -> Target:
    labels = problem.labels
    if kind == "plain":
        return labels
    weights = torch.tensor([0.7, 0.3], device=labels.device).repeat(len(labels), 1)
    mixed = MixedTarget(torch.stack([labels, labels.flip(0)], 1), weights)  # as Mixup pairs rows
    if kind == "mixed":
        return mixed
    return weights.new_zeros(problem.shape[:2]).scatter_add_(1, *mixed)


def lean_student(
    features: Tensor,
    means: Tensor,
    raw_dof: Tensor,
    prior: Tensor,
    constants: Constants,
    labels: Tensor,
) -> Tensor:
    """The default loss on plain labels in the fewest operations, with none of `eager`'s care."""
    c, big_l = constants, math.log(means.shape[1])
    x, n = features.float(), raw_dof.square() + c.least_dof
    x = x - x.mean(1, keepdim=True) if c.centred else x
    peak = torch.lgamma((n + big_l) / 2) - torch.lgamma(n / 2) - big_l / 2 * n.log()
    d = 1 - F.linear(F.normalize(x), F.normalize(means, eps=c.shortest)).float()
    z = c.order * (peak - (n + big_l) / 2 * torch.log1p(d / n)) + prior.log()
    z, own = z - z.detach().amax(1, keepdim=True), labels.clamp(min=0)[:, None]
    # A CPU's float32 sum runs in few lanes, and loses the small terms of 100,000.
    total = z.exp().sum(1, keepdim=True, dtype=torch.float64 if z.is_cpu else None)
    log_p = torch.expm1(c.robustness * (z.gather(1, own) - total.log().float())) / c.robustness
    losses = (prior[own] ** -c.robustness * (c.center_weight * d.gather(1, own) - log_p))[:, 0]
    counted = labels >= 0
    return (losses * counted).sum() / counted.sum()


def _maybe_compiled(function: Callable[..., Tensor], compiled: bool) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False, fullgraph=True) if compiled else function


def lean(problem: Problem, compiled: bool) -> Entry:
    function = _maybe_compiled(lean_student, compiled)
    head = student_head(problem, "eager")
    given = problem.means, problem.raw_dof, tempered.prior(head.tally, slice(None)).float()
    loss_of = functools.partial(function, problem.features, *given, head.constants)
    # Under autocast its cosines are bf16, which ours never are on a GPU.
    tolerance = 5e-2 if problem.setting.autocast else 1e-4
    return Entry(training_step(problem, loss_of), problem.labels, head, tolerance)


def linear(problem: Problem, compiled: bool) -> Entry:
    layer = nn.Linear(problem.shape.dim, problem.shape.classes, device="meta")
    layer.weight, layer.bias = problem.means, problem.bias
    function = _maybe_compiled(lambda x, labels: F.cross_entropy(layer(x), labels), compiled)
    return plain(problem, functools.partial(function, problem.features))


def floor(problem: Problem) -> Entry:
    """The three matrix products, into buffers that exist already."""
    x = problem.features.detach()
    w = problem.means.detach().to(x.dtype)
    if x.is_cuda:  # cuBLAS is slow on rows that are not aligned
        w = F.pad(w, (0, 0, 0, -len(w) % 16))
    cos, dx, dw = x @ w.T, torch.empty_like(x), torch.empty_like(w)
    parts: dict[str, Callable[[], object]] = {
        "cosines": lambda: torch.mm(x, w.T, out=cos),
        "gradient of the features": lambda: torch.mm(cos, w, out=dx),
        "gradient of the means": lambda: torch.mm(cos.T, x, out=dw),
    }
    return Entry(lambda _: [part() for part in parts.values()], problem.labels, parts=parts)


def plain(problem: Problem, loss_of: Callable[[Tensor], Tensor], note: str = "") -> Entry:
    return Entry(training_step(problem, loss_of), problem.labels, note=note)


def backends(shape: Shape, setting: Setting) -> dict[str, Contender]:
    return {name: functools.partial(student, backend=name) for name in setting.backends}


def heads(shape: Shape, setting: Setting) -> dict[str, Contender]:
    return {
        "linear": functools.partial(linear, compiled=False),
        **backends(shape, setting),
        **{f"function-{b}": functools.partial(function, backend=b) for b in setting.backends},
        "eager": functools.partial(student, backend="eager"),
        "lean": functools.partial(lean, compiled=False),
        "lean-compiled": functools.partial(lean, compiled=True),
        "linear-compiled": functools.partial(linear, compiled=True),
        "floor": floor,
    }


def variants(shape: Shape, setting: Setting) -> dict[str, Contender]:
    """Every base loss and kind of target."""
    kinds: dict[str, dict[str, Any]] = {name: {"base": name} for name in bases.NAMES}
    kinds |= {kind: {"target": kind} for kind in ("mixed", "dense")}
    kinds["smoothing"] = {"label_smoothing": 0.1}
    return {
        f"{backend}-{name}": functools.partial(student, backend=backend, **options)
        for backend in setting.backends
        for name, options in kinds.items()
    }
