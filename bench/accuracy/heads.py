"""The heads that are compared. Each gives its loss when called, and has `topk`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.accuracy.cases import Problem
from student_ext import StudentLoss


class Linear(nn.Linear):
    """With `adjust`, the logit adjustment of Menon et al. 2021, which is told the counts."""

    def __init__(self, problem: Problem, adjust: bool = False) -> None:
        super().__init__(problem.dim, problem.classes)
        counts = problem.train[1].bincount(minlength=problem.classes)
        self.shift = (counts + 1.0).log() if adjust else None

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        bias = self.bias if self.shift is None else self.bias + self.shift
        return F.cross_entropy(F.linear(features, self.weight, bias), labels)

    def topk(self, features: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return self.logits(features).softmax(1).topk(k)


class CosFace(Linear):
    """Wang et al. 2018, with a scale and margin that suit the glyphs."""

    SCALE, MARGIN = 24.0, 0.1

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        nn.init.xavier_uniform_(self.weight)

    def logits(self, features: Tensor) -> Tensor:
        return self.SCALE * F.normalize(features) @ F.normalize(self.weight).T

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:  # type: ignore[override]
        logits = self.logits(features)
        logits[torch.arange(len(labels)), labels] -= self.SCALE * self.MARGIN
        return F.cross_entropy(logits, labels)


HEADS: dict[str, Callable[[Problem], Linear | StudentLoss]] = {
    "linear": Linear,
    "adjusted": lambda problem: Linear(problem, adjust=True),
    "cosface": CosFace,
    "student": lambda problem: StudentLoss(problem.classes, problem.dim),
    "bounded": lambda problem: StudentLoss(problem.classes, problem.dim, form="bounded"),
    "sampled": lambda problem: StudentLoss(
        problem.classes, problem.dim, negatives=max(2, problem.classes // 10)
    ),
}
