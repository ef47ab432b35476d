"""A shape, and data for it that looks like the middle of a training run."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Shape(NamedTuple):
    batch: int
    classes: int
    dim: int

    @staticmethod
    def parse(text: str) -> "Shape":
        match = re.fullmatch(r"(\d+)x(\d+)x(\d+)", re.sub(r"[,_ ]", "", text).replace("×", "x"))
        if not match or int(match[2]) < 2 or 0 in map(int, match.groups()):
            raise ValueError(f"a shape is BxKxD with K >= 2, such as 256x1000x2048, not {text!r}")
        return Shape(*map(int, match.groups()))

    def __str__(self) -> str:
        return "x".join(map(str, self))


@dataclass(frozen=True)
class Setting:
    device: str
    autocast: bool  # bf16 features under bf16 autocast; the means stay float32
    seconds: float  # of timing, for each contender and shape
    backends: tuple[str, ...] = ("native",)
    negatives: int = 65_536  # the classes that a sampled head scores

    def precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.autocast)


@dataclass(frozen=True)
class Problem:
    """All contenders share these tensors: `means` is the linear layers' weight too."""

    shape: Shape
    setting: Setting
    features: Tensor
    means: nn.Parameter
    raw_dof: nn.Parameter
    bias: nn.Parameter
    labels: Tensor
    counts: Tensor  # of each label

    @staticmethod
    def make(shape: Shape, setting: Setting) -> "Problem":
        """Each row has a cosine of about 0.7 with its class, and 20% of the labels are wrong."""
        batch, classes, dim = shape
        torch.manual_seed(0)
        with torch.device(setting.device):
            means = torch.randn(classes, dim).mul_(dim**-0.5)
            truth = torch.randint(classes, (batch,))
            noise = torch.randn(batch, dim) * dim**-0.5
            features = 4 * (F.normalize(means[truth], dim=1) + noise)
            labels = torch.where(torch.rand(batch) < 0.2, torch.randint(classes, (batch,)), truth)
            raw_dof, bias = torch.rand(classes) - 0.5, torch.zeros(classes)
            counts = torch.randint(20, 200, (classes,))
        features = features.to(torch.bfloat16 if setting.autocast else torch.float32)
        parameters = nn.Parameter(means), nn.Parameter(raw_dof), nn.Parameter(bias)
        return Problem(shape, setting, features.requires_grad_(), *parameters, labels, counts)

    def clear_gradients(self) -> None:
        self.features.grad = self.means.grad = self.raw_dof.grad = self.bias.grad = None

    def gradient_bytes(self) -> int:
        leaves = self.features, self.means, self.raw_dof, self.bias
        gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
        return sum((g._values() if g.is_sparse else g).nbytes for g in gradients)
