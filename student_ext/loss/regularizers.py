"""Self-Filtering's confidence regularisers (Wei et al. 2022), on any model's logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from student_ext.loss import precision
from student_ext.loss.checks import check_floats, check_number, check_plain, known_labels


def confidence(
    logits: Tensor, labels: Tensor, threshold: float = 0.2, ignore_index: int = -100
) -> Tensor:
    """-(1 / K) sum_k sg(max(0, T - p_k / p_y)) ln p_k for each row, [B]. Ignored rows give 0."""
    log_p = _log_softmax(logits, threshold)
    check_plain(labels, logits)
    labels, ignored = known_labels(labels.long(), logits.shape[1], ignore_index)
    log_py = log_p.gather(1, labels[:, None])
    alpha = (threshold - (log_p - log_py).detach().exp()).clamp(min=0)
    return -(alpha * log_p).mean(1).masked_fill(ignored, 0)


def warmup_confidence(logits: Tensor, threshold: float = 0.2) -> Tensor:
    """-sg(max(0, T - p_2 / p_1)) ln p_2 for each row, [B]; p_1 and p_2 are the two largest."""
    first, second = _log_softmax(logits, threshold).topk(2, dim=1).values.unbind(1)
    return -(threshold - (second - first).detach().exp()).clamp(min=0) * second


def _log_softmax(logits: Tensor, threshold: float) -> Tensor:
    check_number("threshold", threshold, high=1)
    check_floats("logits", logits)
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise ValueError(
            f"logits must have shape [B, K] with at least 2 classes, but has {tuple(logits.shape)}"
        )
    return torch.log_softmax(logits, 1, dtype=precision.accumulator(logits))


@dataclass(frozen=True)
class _Weighted:
    threshold: float
    weight: float

    def __post_init__(self) -> None:
        check_number("threshold", self.threshold, high=1)
        check_number("weight", self.weight)


@dataclass(frozen=True)
class Confidence(_Weighted):
    """The term for the epochs after the warm-up."""

    threshold: float = 0.2
    weight: float = 0.1

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.weight * confidence(logits, labels, self.threshold)


@dataclass(frozen=True)
class WarmupConfidence(_Weighted):
    """The term for the warm-up, when no label is trusted yet."""

    threshold: float = 0.2
    weight: float = 0.5

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.weight * warmup_confidence(logits, self.threshold)


Regularizer = Confidence | WarmupConfidence
