"""Cases in which a small MLP learns from pixels or from embeddings."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from bench.accuracy.glyphs import CLASSES
from bench.accuracy.problem import Problem, accuracy_under, adam, mislabelled, sgd


def _hidden(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Dropout(0.1), nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs)]


def glyphs(
    file: Path, classes: int, wrong: float, epochs: int, dim: int = 128, by_sgd: bool = False
) -> Problem:
    """Random characters at 16 x 16. The first 6,000 test images count."""
    arrays, splits = np.load(file), []
    renamed = np.random.default_rng(0).permutation(CLASSES).argsort()
    for split in ("train", "test"):
        labels = renamed[arrays[f"y_{split}"]]
        pictures = torch.tensor(arrays[f"x_{split}"][labels < classes])
        x = F.avg_pool2d(pictures[:, None] / 255, 2).flatten(1)
        x = (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True)
        splits.append((x, torch.tensor(labels[labels < classes])))
    (x, y), (x_test, y_test) = splits

    def body() -> nn.Module:
        return nn.Sequential(*_hidden(256, 512), nn.ReLU(), *_hidden(512, dim))

    train, test = (x, mislabelled(y, classes, wrong)), (x_test[:6000], y_test[:6000])
    optimizer, rates = sgd(0.1) if by_sgd else adam(4e-3), (1, 10) if classes <= 1000 else (1,)
    return Problem(train, test, classes, dim, body, optimizer, 256, epochs, rates=rates)


def embeddings(file: Path, noisy: bool = False, by_sgd: bool = False, tail: float = 1) -> Problem:
    """40% of the samples, thinned until the classes' sizes span `tail` to 1.

    Such a tail is scored with the shares that it was trained on.
    """
    arrays = {name: torch.tensor(array) for name, array in np.load(file).items()}
    true, y_test = arrays["y_train_clean"].long(), arrays["y_test"].long()
    classes, spread = int(y_test.max()) + 1, arrays["x_train"].float().std()
    torch.manual_seed(0)
    shares = tail ** -(torch.randperm(classes) / (classes - 1))
    taken = torch.rand(len(true)) < 0.4 * shares[true]
    x, y = arrays["x_train"][taken] / spread, (arrays["y_train"].long() if noisy else true)[taken]

    def body() -> nn.Module:
        return nn.Sequential(*_hidden(x.shape[1], 256), nn.ReLU())

    test, optimizer = (arrays["x_test"] / spread, y_test), sgd(0.01) if by_sgd else adam(1e-3)
    problem = Problem((x, y), test, classes, 256, body, optimizer, 64, 10)
    return problem if tail == 1 else problem._replace(score=accuracy_under(shares))


def balanced(problem: Problem) -> Problem:
    """The heads get the counts, and every class weighs the same in the score."""
    return problem._replace(counted=True, score=accuracy_under(torch.ones(problem.classes)))


def mostly_wrong(file: Path) -> Problem:
    """6,000 samples with 60% wrong labels, for long enough to learn them by heart."""
    problem = embeddings(file)
    x, y = (tensor[:6000] for tensor in problem.train)
    return problem._replace(train=(x, mislabelled(y, problem.classes, 0.6)), epochs=30)


def background(file: Path) -> Problem:
    """CIFAR-10's cats, birds and trucks make 5% of the samples, and all the rest is one class."""
    problem = embeddings(file)
    (x, y), (x_test, y_test) = problem.train, problem.test
    merged = torch.tensor([0, 0, 2, 1, 0, 0, 0, 0, 0, 3])
    taken = (merged[y] == 0) | (torch.rand(len(y)) < 0.12)
    return problem._replace(
        train=(x[taken], merged[y[taken]]),
        test=(x_test, merged[y_test]),
        classes=4,
        score=accuracy_under(torch.tensor([57.0, 1, 1, 1])),
    )


def majority(file: Path, share: float) -> Problem:
    """Clean CIFAR-10, in which cats make this share of the samples."""
    problem = embeddings(file)
    (x, y), shares = problem.train, torch.full((10,), (1 - share) / 9 / share)
    shares[3] = 1
    taken = torch.multinomial(shares[y], 10_000, replacement=True)
    return problem._replace(train=(x[taken], y[taken]), score=accuracy_under(shares))
