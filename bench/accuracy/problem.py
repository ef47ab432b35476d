"""What a case consists of, and the scores that cases are judged by."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Optimizer = Callable[..., torch.optim.Optimizer]
Score = Callable[[Tensor, Tensor, Tensor], float]  # of the features, predictions and true labels


def accuracy(_: Tensor, predicted: Tensor, true: Tensor) -> float:
    return 100 * (predicted == true).double().mean().item()


def accuracy_under(shares: Tensor) -> Score:
    """The accuracy on a test set whose classes had these shares."""

    def score(_: Tensor, predicted: Tensor, true: Tensor) -> float:
        recalls = true.bincount((predicted == true).float()) / true.bincount()
        return 100 * (recalls @ shares / shares.sum()).item()

    return score


def recall_at_1(features: Tensor, _: Tensor, true: Tensor) -> float:
    """How often a sample's nearest other sample, by cosine, has its class."""
    unit = F.normalize(features)
    nearest = torch.cat([(part @ unit.T).topk(2).indices[:, 1] for part in unit.split(2000)])
    return accuracy(features, true[nearest], true)


def shuffled(x: Tensor, size: int) -> Iterable[Tensor]:
    return torch.randperm(len(x)).tensor_split(len(x) // size)


class Problem(NamedTuple):
    train: tuple[Tensor, Tensor]  # a text's tokens have a label each, or -100
    test: tuple[Tensor, Tensor]
    classes: int
    dim: int
    body: Callable[[], nn.Module]
    optimizer: Optimizer
    batch: int
    epochs: int
    score: Score = accuracy
    counted: bool = False  # whether the heads are told how common each label is
    rates: tuple[float, ...] = (1, 10)  # the factors on the learning rate that a linear head tries
    warmup: float = 0.0  # the share of the steps over which the rate rises
    clip: float | None = None
    batches: Callable[[Tensor, int], Iterable[Tensor]] = shuffled


def sgd(lr: float, nesterov: bool = False) -> Optimizer:
    settings = {"momentum": 0.9, "weight_decay": 5e-4, "nesterov": nesterov, "fused": True}
    return partial(torch.optim.SGD, lr=lr, **settings)  # type: ignore[arg-type]


def adam(lr: float, weight_decay: float = 0.0) -> Optimizer:
    return partial(torch.optim.Adam, lr=lr, weight_decay=weight_decay, fused=True)


def mislabelled(labels: Tensor, classes: int, share: float) -> Tensor:
    """`labels`, of which a random `share` names any other class."""
    torch.manual_seed(0)
    wrong = torch.rand(len(labels)) < share
    return torch.where(wrong, (labels + torch.randint(1, classes, labels.shape)) % classes, labels)
