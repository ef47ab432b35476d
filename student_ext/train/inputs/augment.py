"""Augmentation of whole batches on the device, each sample with its own draw."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from student_ext import MixedTarget
from student_ext.train.settings import Settings

from .preprocessing import Preprocessing


def _uniform(x: Tensor, reach: float, *shape: int) -> Tensor:
    return x.new_empty(len(x), *shape).uniform_(-reach, reach)


def shift(x: Tensor, reach: int = 0) -> Tensor:
    """A random crop after padding with the edge: by 2 pixels at side 28, by 4 at side 32."""
    count, _, height, width = x.shape
    reach = reach or (height // 8 if height >= 32 else max(1, height // 12))
    offsets = torch.randint(-reach, reach + 1, (2, count, 1), device=x.device)
    rows = (torch.arange(height, device=x.device) + offsets[0]).clamp(0, height - 1)
    columns = (torch.arange(width, device=x.device) + offsets[1]).clamp(0, width - 1)
    x = x.gather(2, rows[:, None, :, None].expand_as(x))
    return x.gather(3, columns[:, None, None, :].expand_as(x))


def _on_black(x: Tensor, degrees: float, preprocessing: Preprocessing) -> Tensor:
    """The paper's view of CIFAR: a crop after padding by 4, a flip and a rotation."""
    black = preprocessing.normalise(x.new_zeros(1, *preprocessing.shape))
    x = shift(F.pad(x - black, [1] * 4), reach=4)[..., 1:-1, 1:-1]
    x = _flip(x)
    if degrees:
        warp = F.pad(_rotation(x, degrees), (0, 1))
        grid = F.affine_grid(warp, list(x.shape), align_corners=False)
        x = F.grid_sample(x, grid, "nearest", align_corners=False)
    return x + black


def _flip(x: Tensor) -> Tensor:
    return torch.where(_uniform(x, 1, 1, 1, 1) > 0, x.flip(3), x)


def _rotation(x: Tensor, degrees: float) -> Tensor:
    angle = _uniform(x, math.radians(degrees))
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)


def weak(x: Tensor, augment: str, preprocessing: Preprocessing) -> Tensor:
    """The view that `--augment` names."""
    if augment == "none" or x.ndim == 2:
        return x
    if augment.startswith("paper"):
        return _on_black(x, 20 if augment == "paper-cifar100" else 0, preprocessing)
    if not preprocessing.crops:  # or else the feed has cropped at random
        x = shift(x)
    return _flip(x) if augment == "crop-flip" else x


def strong(x: Tensor) -> Tensor:
    """FixMatch's strong view: a warp, a change of tone and a cut-out; for vectors, dropout."""
    if x.ndim == 2:
        return F.dropout(x, 0.3)
    warp = torch.cat([_rotation(x, 15) + _uniform(x, 0.15, 2, 2), _uniform(x, 0.1, 2, 1)], 2)
    grid = F.affine_grid(warp, list(x.shape), align_corners=False)
    x = F.grid_sample(x, grid, padding_mode="border", align_corners=False)
    if x.shape[1] > 1:
        x = torch.lerp(x, x.mean(1, keepdim=True), _uniform(x, 0.8, 1, 1, 1))
        x = x * (1 + _uniform(x, 0.5, 1, 1, 1)) + _uniform(x, 0.5, 1, 1, 1)
    rows, columns = (
        (torch.linspace(-1, 1, side, device=x.device) - _uniform(x, 1, 1)).abs() < 0.25
        for side in x.shape[2:]
    )
    return x.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)


def mix(x: Tensor, labels: Tensor, settings: Settings) -> tuple[Tensor, Tensor | MixedTarget]:
    """Mixup or CutMix, each half of the time if both are on."""
    if not (settings.mixup or settings.cutmix):
        return x, labels
    from torchvision.transforms import v2

    count = len(x)
    kinds = [(v2.MixUp, settings.mixup), (v2.CutMix, settings.cutmix)]
    mixer = v2.RandomChoice([kind(alpha=a, num_classes=count) for kind, a in kinds if a])
    # Mixing the rows' positions instead of their labels gives [B, B] weights, not [B, K].
    images = x if x.ndim == 4 else x[:, None, None]
    mixed, weights = mixer(images, torch.arange(count, device=x.device))
    weights, sources = weights.topk(2)
    return mixed.reshape(x.shape), MixedTarget(labels[sources], weights)
