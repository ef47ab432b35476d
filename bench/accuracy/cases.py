"""The data, network and optimiser of each row of the table."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.accuracy.glyphs import CLASSES


class Problem(NamedTuple):
    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    classes: int
    dim: int
    body: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    batch: int
    epochs: int


def _sgd(lr: float) -> Callable[..., torch.optim.Optimizer]:
    return partial(torch.optim.SGD, lr=lr, momentum=0.9, weight_decay=5e-4)


def _hidden(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Dropout(0.1), nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs)]


def glyphs(
    file: Path, classes: int, wrong: float, epochs: int, dim: int = 128, sgd: bool = False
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
    torch.manual_seed(0)
    y = torch.where(
        torch.rand(len(y)) < wrong, (y + torch.randint(1, classes, y.shape)) % classes, y
    )

    def body() -> nn.Module:
        return nn.Sequential(*_hidden(256, 512), nn.ReLU(), *_hidden(512, dim))

    optimizer = _sgd(0.1) if sgd else partial(torch.optim.Adam, lr=4e-3, fused=True)
    return Problem(
        (x, y), (x_test[:6000], y_test[:6000]), classes, dim, body, optimizer, 256, epochs
    )


def embeddings(file: Path, tail: float, noisy: bool, sgd: bool) -> Problem:
    """40% of the samples, thinned until the classes' sizes span `tail` to 1."""
    arrays = {name: torch.tensor(array) for name, array in np.load(file).items()}
    true, y_test = arrays["y_train_clean"].long(), arrays["y_test"].long()
    classes, spread = int(y_test.max()) + 1, arrays["x_train"].float().std()
    torch.manual_seed(0)
    rarity = torch.randperm(classes) / (classes - 1)
    taken = torch.rand(len(true)) < 0.4 * tail ** -rarity[true]
    x, y = arrays["x_train"][taken] / spread, (arrays["y_train"].long() if noisy else true)[taken]

    def body() -> nn.Module:
        return nn.Sequential(*_hidden(x.shape[1], 256), nn.ReLU())

    optimizer = _sgd(0.01) if sgd else partial(torch.optim.Adam, lr=1e-3, fused=True)
    return Problem(
        (x, y), (arrays["x_test"] / spread, y_test), classes, 256, body, optimizer, 64, 10
    )


GLYPHS = "glyphs.npz"

# Each row's file, and how to make its problem from that.
TABLE: dict[str, tuple[str, Callable[[Path], Problem]]] = {
    "2000-clean": (GLYPHS, lambda file: glyphs(file, 2000, 0, 8)),
    "2000-noisy": (GLYPHS, lambda file: glyphs(file, 2000, 0.4, 16)),
    "8000-clean": (GLYPHS, lambda file: glyphs(file, 8000, 0, 8)),
    "8000-noisy": (GLYPHS, lambda file: glyphs(file, 8000, 0.4, 8)),
    "20902-clean": (GLYPHS, lambda file: glyphs(file, CLASSES, 0, 6)),
    "cifar10-tail": ("cifar10n_features.npz", lambda file: embeddings(file, 50, False, False)),
    "cifar10n-tail-sgd": ("cifar10n_features.npz", lambda file: embeddings(file, 50, True, True)),
    "cifar100n-sgd": ("cifar100n_features.npz", lambda file: embeddings(file, 1, True, True)),
    "cifar100n-tail": ("cifar100n_features.npz", lambda file: embeddings(file, 20, True, False)),
}
CASES = TABLE | {
    "20902-noisy": (GLYPHS, lambda file: glyphs(file, CLASSES, 0.4, 6)),
    "2000-clean-d512": (GLYPHS, lambda file: glyphs(file, 2000, 0, 8, dim=512)),
    "2000-noisy-d512": (GLYPHS, lambda file: glyphs(file, 2000, 0.4, 16, dim=512)),
    "2000-clean-d2048": (GLYPHS, lambda file: glyphs(file, 2000, 0, 8, dim=2048)),
    "2000-noisy-d2048": (GLYPHS, lambda file: glyphs(file, 2000, 0.4, 16, dim=2048)),
    "2000-clean-sgd": (GLYPHS, lambda file: glyphs(file, 2000, 0, 8, sgd=True)),
    "2000-noisy-sgd": (GLYPHS, lambda file: glyphs(file, 2000, 0.4, 16, sgd=True)),
    "banking77-clean": ("banking77_features.npz", lambda file: embeddings(file, 1, False, False)),
    "agnews-noisy": ("agnews_features.npz", lambda file: embeddings(file, 1, True, False)),
    "trec-noisy": ("trec_features.npz", lambda file: embeddings(file, 1, True, False)),
}
