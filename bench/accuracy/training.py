"""Trains a head on a problem, and scores it after each epoch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.accuracy import heads
from bench.accuracy.problem import Problem
from student_ext import StudentLoss


class Result(NamedTuple):
    """In percent, on the test set."""

    last: float
    best: float
    confidence: float  # the mean top probability, at the last epoch
    as_linear: float | None  # the last score of a Student head's `to_linear()`


def train(problem: Problem, head_spec: str, rate: float = 1, seed: int = 0) -> Result:
    """`rate` multiplies the head's learning rate."""
    torch.manual_seed(seed)
    body, head, (x, y) = problem.body(), heads.make(head_spec, problem), problem.train
    optimizer = problem.optimizer([{"params": part.parameters()} for part in (body, head)])
    optimizer.param_groups[1]["lr"] *= rate
    steps, scores = problem.epochs * len(y) / problem.batch, []

    def factor(step: int) -> float:
        rise = (step + 1) / (problem.warmup * steps + 1)
        return min(rise, 1) * (1 + math.cos(math.pi * step / steps)) / 2

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    for _ in range(problem.epochs):
        body.train()
        for rows in problem.batches(x, problem.batch):
            head(*_labelled(body, x[rows], y[rows])).backward()
            if problem.clip:
                nn.utils.clip_grad_norm_([*body.parameters(), *head.parameters()], problem.clip)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if isinstance(head, StudentLoss):
            head.find_rivals()
        with torch.no_grad():
            pairs = zip(*(tensor.split(200) for tensor in problem.test), strict=True)
            features, true = zip(*(_labelled(body.eval(), *pair) for pair in pairs), strict=True)
            top = zip(*(head.topk(part, 1) for part in features), strict=True)
        confidence, predicted = (torch.cat(column)[:, 0] for column in top)
        scores.append(problem.score(torch.cat(features), predicted, torch.cat(true)))

    as_linear = None
    if isinstance(head, StudentLoss):
        linear = head.to_linear()
        predicted = torch.cat([linear(part).argmax(1) for part in features])
        as_linear = problem.score(torch.cat(features), predicted, torch.cat(true))
    return Result(scores[-1], max(scores), 100 * confidence.mean().item(), as_linear)


def _labelled(body: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The features and labels of the samples, or of those tokens that have a label."""
    features = body(x)
    return (features, y) if y.ndim == 1 else (features[y >= 0], y[y >= 0])
