"""Whole steps of a head with its optimiser, over all classes or a sample, and predictions."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from bench import contenders
from bench.contenders import Contender, Entry, Target, student_head, training_step
from bench.problem import Problem, Setting, Shape
from student_ext import RowAdam

RATE = 1e-6  # so small that the one batch is never learnt, and the shared means stay as they are
SPARSE: dict[str, Callable[..., Optimizer]] = {"adam": RowAdam, "sgd": SGD}


def optimised(problem: Problem, passes: Callable[[Target], object], optimizer: Optimizer) -> Entry:
    def run(target: Target) -> object:
        loss = passes(target)
        optimizer.step()
        return loss

    return Entry(run, problem.labels, capturable=isinstance(optimizer, RowAdam))


def linear(problem: Problem) -> Entry:
    optimizer = Adam([problem.means, problem.bias], RATE, fused=True)
    return optimised(problem, contenders.linear(problem, compiled=False).run, optimizer)


def exact(problem: Problem, backend: str) -> Entry:
    optimizer = Adam([problem.means, problem.raw_dof], RATE, fused=True)
    return optimised(problem, contenders.student(problem, backend).run, optimizer)


def sampled(problem: Problem, backend: str, optimizer: str) -> Entry:
    head = student_head(problem, backend, negatives=problem.setting.negatives, sparse=True)
    passes = training_step(problem, functools.partial(head, problem.features))
    options = {"backend": backend} if optimizer == "adam" else {}
    return optimised(problem, passes, SPARSE[optimizer](head.parameters(), RATE, **options))


def partial_fc(problem: Problem, optimizer: str, scale: float = 64, margin: float = 0.4) -> Entry:
    """CosFace on Partial FC's draw of classes, with a gradient for those rows alone."""
    classes, device = problem.shape.classes, problem.setting.device
    count = min(max(problem.setting.negatives, problem.shape.batch), classes)

    def passes(labels: Target) -> Tensor:
        assert isinstance(labels, Tensor)
        problem.clear_gradients()
        priority = torch.rand(classes, device=device).index_fill_(0, labels, 2)
        drawn = priority.topk(count, sorted=False).indices.sort().values
        places = torch.searchsorted(drawn, labels)
        rows = problem.means.detach().index_select(0, drawn).requires_grad_()
        with problem.setting.precision():
            logits = F.linear(scale * F.normalize(problem.features), F.normalize(rows))
            shift = logits.new_full((len(labels), 1), -scale * margin)
            loss = F.cross_entropy(logits.scatter_add_(1, places[:, None], shift), places)
        loss.backward()
        assert rows.grad is not None
        problem.means.grad = torch.sparse_coo_tensor(
            drawn[None], rows.grad, problem.means.shape, is_coalesced=True, check_invariants=False
        )
        return loss.detach()

    return optimised(problem, passes, SPARSE[optimizer]([problem.means], RATE))


def sampled_heads(shape: Shape, setting: Setting) -> dict[str, Contender]:
    return {
        f"{backend}-sampled-{name}": functools.partial(sampled, backend=backend, optimizer=name)
        for backend in setting.backends
        for name in SPARSE
    }


def steps(shape: Shape, setting: Setting) -> dict[str, Contender]:
    return {
        "linear-adam": linear,
        **{f"{b}-exact-adam": functools.partial(exact, backend=b) for b in setting.backends},
        **sampled_heads(shape, setting),
        **{f"partial-fc-{name}": functools.partial(partial_fc, optimizer=name) for name in SPARSE},
    }


def prediction(problem: Problem, backend: str, k: int | None) -> Entry:
    """`topk`, or without k the exact loss, both with no gradient."""
    head = student_head(problem, backend).eval()

    def run(target: Target) -> object:
        with torch.no_grad(), problem.setting.precision():
            return head.topk(problem.features, k) if k else head(problem.features, target)

    return Entry(run, problem.labels)


def predictions(shape: Shape, setting: Setting) -> dict[str, Contender]:
    kinds = {"forward": None, "top-1": 1, "top-5": min(5, shape.classes)}
    return {
        f"{backend}-{name}": functools.partial(prediction, backend=backend, k=k)
        for backend in setting.backends
        for name, k in kinds.items()
    }
