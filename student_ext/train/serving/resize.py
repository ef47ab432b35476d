"""A model's preprocessing of pictures in exportable operations, equal to Pillow's to the bit."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from student_ext.data import InputError
from student_ext.train.inputs.preprocessing import Preprocessing, grey

_UNIT = 2.0**22  # Pillow's weights are whole multiples of its inverse


def _bilinear(x: Tensor) -> Tensor:
    return (1 - x).clamp(min=0)


def _bicubic(x: Tensor) -> Tensor:
    near, far = (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5
    return torch.where(x < 1, near, far * (x < 2))


_FILTERS = {"bilinear": _bilinear, "bicubic": _bicubic}


class Pictures(nn.Module):
    """uint8 RGB [B, H, W, 3], of any size -> resized, cropped and normalised [B, C, side, side]."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        if preprocessing.interpolation not in _FILTERS:
            raise InputError(f"{preprocessing.interpolation} resizing cannot be exported")
        self.own = preprocessing
        self.register_buffer("mean", torch.tensor(preprocessing.mean)[:, None, None])
        self.register_buffer("std", torch.tensor(preprocessing.std)[:, None, None])

    def forward(self, pictures: Tensor) -> Tensor:
        x = pictures.permute(0, 3, 1, 2)
        x = (grey(x) if self.own.shape[0] == 1 else x).double()
        rows, columns = (torch.arange(n, device=x.device).double() for n in x.shape[2:])
        shorter = torch.minimum(rows[-1], columns[-1]) + 1
        x = _pixels(x @ self._weights(columns, shorter).T)
        x = _pixels(self._weights(rows, shorter) @ x)
        return (x.float() / 255 - self.mean) / self.std

    def _weights(self, source: Tensor, shorter: Tensor) -> Tensor:
        """[side, n] for the n positions of `source`: only what the crop keeps is computed."""
        own, side, length = self.own, self.own.shape[1], source[-1] + 1
        resized = (own.resize * length / (length if own.squash else shorter)).floor()
        kept = torch.arange(side, device=source.device).double() + ((resized - side) / 2).round()
        scale = length / resized
        distance = (source - ((kept + 0.5) * scale)[:, None] + 0.5) * (1 / scale.clamp(min=1))
        weights = _FILTERS[own.interpolation](distance.abs())
        return (weights / weights.sum(1, keepdim=True) * _UNIT + 0.5).floor()


def _pixels(sums: Tensor) -> Tensor:
    return (sums / _UNIT + 0.5).floor().clamp(0, 255)
