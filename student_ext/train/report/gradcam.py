"""Grad-CAM (Selvaraju et al. 2017): where in an image the evidence for its class lies."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from student_ext.train.architecture.network import Network


@torch.enable_grad()
def grad_cam(network: Network, x: Tensor) -> tuple[Tensor, Tensor]:
    """Heat in [0, 1], [B, H, W], on the last square feature map; and the predicted classes."""
    x = x.detach().requires_grad_()
    last = x

    def keep(module: nn.Module, inputs: object, output: object) -> None:
        nonlocal last
        if not isinstance(output, Tensor) or isinstance(module, nn.Dropout):
            return  # dropout also sees attention matrices, which are square too
        if output.ndim == 4 and output.shape[2] == output.shape[3] > 1:
            last = output

    hooks = [module.register_forward_hook(keep) for module in network.backbone.modules()]
    try:
        features = network.eval().features(x)
    finally:
        for hook in hooks:
            hook.remove()
    head: Any = network.head  # not a sharded one
    scores, predicted = head.logits(features).max(1)
    if hasattr(head, "means"):
        # A distance's gradient vanishes at the mean: it shows what is missing, not the evidence.
        scores = features * (head.means[predicted] - head.means.mean(0))
    (gradient,) = torch.autograd.grad(scores.sum(), last)
    # Grad-CAM averages the gradient over the map first. Under global pooling that changes nothing;
    # under a dense layer it loses the position, so it is left out (Draelos and Carin 2020).
    heat = (gradient * last.detach()).sum(1, keepdim=True).relu().float()
    border = _border(network.backbone, x.shape[2], heat.shape[2])
    heat = F.interpolate(heat, x.shape[2] - 2 * border, mode="bilinear")
    heat = F.pad(heat, [border] * 4)[:, 0]
    return heat / heat.amax((1, 2), keepdim=True).clamp_min(1e-30), predicted


def _border(backbone: nn.Module, side: int, cells: int) -> int:
    """The pixels at each edge that unpadded convolutions leave outside the feature map."""
    convolutions = (module for module in backbone.modules() if isinstance(module, nn.Conv2d))
    if not any(c.padding == (0, 0) and c.kernel_size > c.stride for c in convolutions):
        return 0
    stride = 2 ** (max(1, side // cells).bit_length() - 1)
    return max(0, side - cells * stride) // 2
