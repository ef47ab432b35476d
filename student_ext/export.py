"""The trained head as a module of ordinary operations, for torch.export and ONNX."""

import math

import torch
from torch import Tensor, nn

from student_ext import checks, density, precision
from student_ext.head import StudentLoss


class Predictor(nn.Module):
    """A frozen copy of `head`, with its form and temperature folded into the constants.

    It maps features [..., D] to `head.probabilities(features)`, or with `k` to what
    `head.topk(features, k)` returns. Either way it forms the [B, K] probabilities.
    """

    unit_means: Tensor
    peak: Tensor
    power: Tensor
    stretch: Tensor

    @torch.no_grad()
    def __init__(self, head: StudentLoss, k: int | None = None) -> None:
        super().__init__()
        if not isinstance(head, StudentLoss):
            raise TypeError(
                f"head must be a StudentLoss, but is a {type(head).__name__}; "
                "a sharded head's gather() returns one"
            )
        if k is not None:
            head._check_k(k)
        self.k = k
        means, n = head._classes().means, head.dof
        # z / T = peak - power log1p(stretch (1 - cos))
        self.register_buffer("unit_means", density.unit(means.to(n.dtype)))
        self.register_buffer("peak", density.log_peak(n, head.dim) / head.temperature)
        self.register_buffer("power", (n + math.log(head.dim)) / 2 / head.temperature)
        self.register_buffer("stretch", head.options.scale / n)
        self.eval()

    def forward(self, features: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        checks.check_features(features, self.unit_means)
        with precision.no_autocast(features):
            cos = density.unit(features.to(self.unit_means.dtype)) @ self.unit_means.T
            p = (self.peak - self.power * _log1p(self.stretch * (1 - cos))).softmax(-1)
        if self.k is None:
            return p
        top = p.topk(self.k, dim=-1)
        return top.values, top.indices


def _log1p(u: Tensor) -> Tensor:
    # ONNX has no log1p, and log(1 + u) rounds away a small u, which a large n then multiplies.
    rounded = 1 + u
    return rounded.log() + (u - (rounded - 1)) / rounded
