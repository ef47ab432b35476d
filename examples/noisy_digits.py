"""What the examples share: their data, and the linear head that they compare with."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

CLASSES = 10


def load():
    """Handwritten digits [N, 1, 8, 8]: a training, a held-out and a test set.

    Four in ten of the training labels are replaced by wrong ones.
    """
    digits, generator = load_digits(), torch.Generator().manual_seed(0)
    order = torch.randperm(len(digits.target), generator=generator)
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None] / 8 - 1
    labels = torch.tensor(digits.target)[order]
    labels[:480] = (labels[:480] + torch.randint(1, CLASSES, (480,), generator=generator)) % CLASSES
    parts = slice(0, 1200), slice(1200, 1400), slice(1400, None)
    return [TensorDataset(images[part], labels[part]) for part in parts]


def backbone(dim):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, dim)
    )


class LinearLoss(nn.Linear):
    """A linear layer and its cross-entropy, behind the Student head's interface."""

    def __init__(self, num_classes, dim):
        super().__init__(dim, num_classes)

    def logits(self, features):
        return super().forward(features)

    def forward(self, features, target):
        return F.cross_entropy(self.logits(features), target)
