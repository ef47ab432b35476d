"""The trained head as a module of ordinary operations, for torch.export and ONNX."""

import torch
from torch import Tensor, nn

from student_ext.head import StudentLoss
from student_ext.loss import checks, density, logits, precision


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
            checks.check_k(k, head.num_classes)
        self.k, classes = k, head._classes(head.use_prior)
        dtype = precision.accumulator(classes.means)
        peak, power, stretch = logits.terms(classes, head.options, dtype, slice(None))
        self.constants = constants = classes.constants(head.options)
        self.register_buffer("unit_means", density.unit_means(classes.means.to(dtype), constants))
        self.register_buffer("peak", (peak - peak.max()) / head.temperature)
        self.register_buffer("power", power / head.temperature)
        self.register_buffer("stretch", stretch)
        self.eval()

    def forward(self, features: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        checks.checked_rows(features, self.unit_means)
        dtype = precision.accumulator(self.unit_means)  # wider than the constants, after half()
        with precision.no_autocast(features):
            rows = density.unit_features(features.to(dtype), self.constants)
            cos = rows.to(self.unit_means.dtype) @ self.unit_means.T
            u = (self.stretch * (1 - cos.to(dtype))).clamp(min=0)
            p = (self.peak - self.power * _log1p(u)).softmax(-1)
        if self.k is None:
            return p
        top = p.topk(self.k, dim=-1)
        return top.values, top.indices


def _log1p(u: Tensor) -> Tensor:
    # ONNX has no log1p, and log(1 + u) rounds away a small u, which a large n then multiplies.
    rounded = 1 + u
    return rounded.log() + (u - (rounded - 1)) / rounded
