"""Grad-CAM (Selvaraju et al. 2017): where in an image the evidence for its class lies."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .network import Network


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
        scores, predicted = network.predictor.logits(network.eval().features(x)).max(1)
    finally:
        for hook in hooks:
            hook.remove()
    (gradient,) = torch.autograd.grad(scores.sum(), last)
    heat = (gradient.mean((2, 3), keepdim=True) * last.detach()).sum(1, keepdim=True).relu().float()
    heat = F.interpolate(heat, x.shape[2:], mode="bilinear")[:, 0]
    return heat / heat.amax((1, 2), keepdim=True).clamp_min(1e-30), predicted


def draw_grad_cam(network: Network, x: Tensor, classes: Sequence[str], path: Path) -> None:
    from .plots import heat_maps

    heat, predicted = grad_cam(network, x)
    low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
    pictures = (x - low) / (high - low).clamp_min(1e-6)
    heat_maps(pictures, heat, [classes[index] for index in predicted.tolist()], path)
