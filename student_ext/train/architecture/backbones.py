"""Backbones: small networks, timm's, and pretrained encoders. Each gives features [B, D]."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from student_ext.data import InputError
from student_ext.encoders import Encoder
from student_ext.train.inputs.preprocessing import Preprocessing
from student_ext.train.settings import Settings

Shape = tuple[int, ...]  # of one sample


def _dense(features: int, width: int) -> list[nn.Module]:
    return [nn.Linear(features, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()]


def _small_cnn(shape: Shape, blocks: list[list[int]], padding: int, dim: int) -> nn.Module:
    """Blocks of 3 x 3 convolutions of the given widths, each ending in a pooling."""
    layers: list[nn.Module] = []
    channels, side = shape[:2]
    for block in blocks:
        for position, width in enumerate(block, 1):
            layers.append(nn.Conv2d(channels, width, 3, padding=padding, bias=False))
            channels, side = width, side + 2 * padding - 2
            if position == len(block):  # pooling first leaves batch norm a quarter of the work
                layers.append(nn.MaxPool2d(2))
                side //= 2
            layers += [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    if side < 1:
        raise InputError(f"images of side {shape[1]} are too small; raise --img-size")
    return nn.Sequential(*layers, nn.Flatten(), *_dense(channels * side * side, dim))


def _paper_cnn(shape: Shape, blocks: list[list[int]], dim: int) -> nn.Module:
    """The Student loss's authors' networks: padded, pooled last, and with their initial weights."""
    layers: list[nn.Module] = []
    channels, side = shape[:2]
    for block in blocks:
        for width in block:
            convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
            nn.init.kaiming_uniform_(convolution.weight, nonlinearity="relu")
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            channels = width
        layers.insert(-1, nn.MaxPool2d(2))  # it commutes with the ReLU, and spares it work
        side //= 2
    if side < 1:
        raise InputError(f"images of side {shape[1]} are too small; raise --img-size")
    dense = _dense(channels * side * side, dim)
    nn.init.xavier_uniform_(dense[0].get_parameter("weight"))
    return nn.Sequential(*layers, nn.Flatten(), *dense)


def _cifar_resnet(shape: Shape, depth: int) -> nn.Module:
    """torchvision's ResNet with a stem that keeps the resolution."""
    from torchvision.models import get_model

    model = get_model(f"resnet{depth}")
    model.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
    model.maxpool = model.fc = nn.Identity()
    return model


def _paper_resnet(shape: Shape) -> nn.Module:
    model = _cifar_resnet(shape, 34)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_uniform_(module.weight, nonlinearity="relu")
    return model


def _mlp(shape: Shape) -> nn.Module:
    hidden = _dense(torch.Size(shape).numel(), 512)
    output = _dense(512, 128)[:-1]
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), *hidden, nn.Dropout(0.3), *output)


OWN: dict[str, Callable[[Shape], nn.Module]] = {
    "cnn2": partial(_small_cnn, blocks=[[32], [64]], padding=0, dim=128),
    "cnn3": partial(_small_cnn, blocks=[[32], [64], [64]], padding=1, dim=128),
    "cnn6": partial(_small_cnn, blocks=[[64, 64], [128, 128], [196, 196]], padding=1, dim=256),
    "paper-cnn2": partial(_paper_cnn, blocks=[[32], [64]], dim=128),
    "paper-cnn6": partial(_paper_cnn, blocks=[[64, 64], [128, 128], [196, 196]], dim=256),
    "paper-resnet34": _paper_resnet,
    "cifar-resnet18": partial(_cifar_resnet, depth=18),
    "cifar-resnet34": partial(_cifar_resnet, depth=34),
    "mlp": _mlp,
}


def _published(name: str) -> Any:
    """timm's record of a model's published weights, if it has one."""
    import timm

    if not timm.is_model(name):
        raise InputError(f"--model must be a timm model or one of {', '.join(OWN)}, got {name!r}")
    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:  # an unknown tag after the dot
        raise InputError(f"--model {name}: {error}") from error


def default_size(name: str) -> int:
    """The side to which large images are brought."""
    if name in OWN:
        return 32
    config = _published(name)
    return config.input_size[-1] if config else 224


def _timm(name: str, shape: Shape) -> nn.Module:
    import timm

    config = _published(name)
    size: dict[str, Any] = {"img_size": shape[1]} if config and config.fixed_input_size else {}
    model = timm.create_model(name, num_classes=0, in_chans=shape[0], **size)
    if isinstance(model, timm.models.VGG):
        # Its dense layers are sized for 224 pixels, and have no batch norm for SGD at 0.1.
        return nn.Sequential(model.features, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return model


class Adapter(nn.Module):
    """What is learnt on top of a pretrained encoder's embeddings."""

    centre: Tensor
    scale: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("scale", torch.ones(()))
        last = nn.Linear(256, dim)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.correction = nn.Sequential(
            nn.Dropout(0.3), nn.Linear(dim, 256), nn.ReLU(), nn.Dropout(0.3), last
        )

    def standardise(self, embeddings: np.ndarray) -> None:
        centre = embeddings.mean(0, dtype=float)
        self.centre.copy_(torch.from_numpy(centre))
        self.scale.fill_(float(embeddings.var(0, dtype=float).mean()) ** 0.5 or 1)

    def forward(self, embeddings: Tensor) -> Tensor:
        x = (embeddings - self.centre) / self.scale
        return x + self.correction(x)


def build_backbone(
    settings: Settings, preprocessing: Preprocessing, encoder: Encoder | None = None
) -> tuple[nn.Module, int]:
    """The backbone and the size of its features."""
    name, shape, width = settings.model, preprocessing.shape, settings.feature_dim
    if settings.encoder:
        dim = encoder.dim if encoder else shape[0]
        parts = {
            "encoder": encoder and encoder.requires_grad_(),
            "adapter": Adapter(dim),
            "projection": nn.Linear(dim, width) if width else None,
        }
        return nn.Sequential(OrderedDict((k, v) for k, v in parts.items() if v)), width or dim
    if preprocessing.kind != "images" and name != "mlp":
        raise InputError(f"--model {name} takes images; feature vectors need --model mlp")
    try:
        model = OWN[name](shape) if name in OWN else _timm(name, shape)
        with torch.no_grad():
            dim = model.eval()(torch.zeros(1, *shape)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--model {name} cannot take inputs of {shape}: {error}") from error
    if width:
        model = nn.Sequential(model, nn.Linear(dim, width))
    return model.train(), width or dim
