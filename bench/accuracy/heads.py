"""The heads that are compared. Each gives its loss when called, and has `topk`."""

import ast
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.accuracy.problem import Problem
from student_ext import StudentLoss


def _counts(problem: Problem) -> Tensor:
    return problem.train[1].bincount(minlength=problem.classes)


class Linear(nn.Linear):
    """With `adjust`, the logit adjustment of Menon et al. 2021, which is told the counts."""

    def __init__(self, problem: Problem, adjust: bool = False) -> None:
        super().__init__(problem.dim, problem.classes)
        self.shift = (_counts(problem) + 1.0).log() if adjust else None

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        bias = self.bias if self.shift is None else self.bias + self.shift
        return F.cross_entropy(F.linear(features, self.weight, bias), labels)

    def topk(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self.logits(features).softmax(1).topk(k)


class CosFace(Linear):
    """Wang et al. 2018, with a scale and margin that suit a few thousand classes."""

    def __init__(self, problem: Problem, scale: float = 24.0, margin: float = 0.1) -> None:
        super().__init__(problem)
        self.scale, self.margin = scale, margin
        nn.init.xavier_uniform_(self.weight)

    def logits(self, features: Tensor) -> Tensor:
        return self.scale * F.normalize(features) @ F.normalize(self.weight).T

    def handicapped(self, cos: Tensor) -> Tensor:
        return cos - self.margin

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        logits, own = self.logits(features), (torch.arange(len(labels)), labels)
        logits[own] = self.scale * self.handicapped(logits[own] / self.scale)
        return F.cross_entropy(logits, labels)


class ArcFace(CosFace):
    """Deng et al. 2019, whose margin is an angle."""

    def __init__(self, problem: Problem, scale: float = 24.0, margin: float = 0.5) -> None:
        super().__init__(problem, scale, margin)

    def handicapped(self, cos: Tensor) -> Tensor:
        return (cos.clamp(-0.9999, 0.9999).acos() + self.margin).clamp(max=torch.pi).cos()


def student(problem: Problem, **options: Any) -> StudentLoss:
    counts = _counts(problem) if problem.counted else None
    return StudentLoss(problem.classes, problem.dim, counts=counts, **options)


HEADS: dict[str, Callable[..., Linear | StudentLoss]] = {
    "linear": Linear,
    "adjusted": lambda problem: Linear(problem, adjust=True),
    "cosface": CosFace,
    "arcface": ArcFace,
    "student": student,
    "bounded": lambda problem: StudentLoss(problem.classes, problem.dim, form="bounded"),
    "sampled": lambda problem, **options: student(
        problem, negatives=max(2, problem.classes // 10), **options
    ),
}


def make(spec: str, problem: Problem) -> Linear | StudentLoss:
    """`spec` is a name in HEADS with any options, as in student:robustness=0.2:margin=0.1."""
    name, *pairs = spec.split(":")
    options = {key: ast.literal_eval(value) for key, value in (p.split("=") for p in pairs)}
    return HEADS[name](problem, **options)
