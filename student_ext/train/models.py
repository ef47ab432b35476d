"""Backbones: the paper's small networks, and timm's. Each maps a batch to features [B, D]."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .inputs import Inputs
from .settings import Settings


def _dense(features: int, width: int) -> list[nn.Module]:
    return [nn.Linear(features, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()]


def _small_cnn(inputs: Inputs, blocks: list[list[int]], padding: int, dim: int) -> nn.Module:
    """Blocks of 3 x 3 convolutions of the given widths, each ending in a pooling."""
    layers: list[nn.Module] = []
    channels, side = inputs.shape[:2]
    for block in blocks:
        for position, width in enumerate(block, 1):
            layers.append(nn.Conv2d(channels, width, 3, padding=padding, bias=False))
            channels, side = width, side + 2 * padding - 2
            if position == len(block):  # pooling first leaves batch norm a quarter of the work
                layers.append(nn.MaxPool2d(2))
                side //= 2
            layers += [nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    if side < 1:
        raise ValueError(f"images of side {inputs.shape[1]} are too small; raise --img-size")
    return nn.Sequential(*layers, nn.Flatten(), *_dense(channels * side * side, dim))


def _paper_cnn(inputs: Inputs, blocks: list[list[int]], dim: int) -> nn.Module:
    """The Student loss's authors' networks: padded, pooled last, and with their initial weights."""
    layers: list[nn.Module] = []
    channels, side = inputs.shape[:2]
    for block in blocks:
        for width in block:
            convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
            nn.init.kaiming_uniform_(convolution.weight, nonlinearity="relu")
            layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            channels = width
        layers.insert(-1, nn.MaxPool2d(2))  # it commutes with the ReLU, and spares it work
        side //= 2
    if side < 1:
        raise ValueError(f"images of side {inputs.shape[1]} are too small; raise --img-size")
    dense = _dense(channels * side * side, dim)
    nn.init.xavier_uniform_(dense[0].get_parameter("weight"))
    return nn.Sequential(*layers, nn.Flatten(), *dense)


def _cifar_resnet(inputs: Inputs, depth: int) -> nn.Module:
    """torchvision's ResNet with a stem that keeps the resolution."""
    from torchvision.models import get_model

    model = get_model(f"resnet{depth}")
    model.conv1 = nn.Conv2d(inputs.shape[0], 64, 3, padding=1, bias=False)
    model.maxpool = model.fc = nn.Identity()
    return model


def _paper_resnet(inputs: Inputs) -> nn.Module:
    model = _cifar_resnet(inputs, 34)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_uniform_(module.weight, nonlinearity="relu")
    return model


def _mlp(inputs: Inputs) -> nn.Module:
    hidden = _dense(torch.Size(inputs.shape).numel(), 512)
    output = _dense(512, 128)[:-1]
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), *hidden, nn.Dropout(0.3), *output)


OWN: dict[str, Callable[[Inputs], nn.Module]] = {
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
        raise ValueError(f"--model must be a timm model or one of {', '.join(OWN)}, got {name!r}")
    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:  # an unknown tag after the dot
        raise ValueError(f"--model {name}: {error}") from error


def default_size(name: str) -> int:
    """The side to which large images are brought."""
    if name in OWN:
        return 32
    config = _published(name)
    return config.input_size[-1] if config else 224


def pretrained_inputs(settings: Settings) -> Inputs:
    """The normalisation that the published weights were trained with."""
    config = None if settings.model in OWN else _published(settings.model)
    if config is None or not config.has_weights:
        raise ValueError(f"--pretrained: --model {settings.model} has no published weights")
    shape = (config.input_size[0], settings.img_size, settings.img_size)
    return Inputs(shape, tuple(config.mean), tuple(config.std))


def _timm(name: str, inputs: Inputs, pretrained: bool) -> nn.Module:
    import timm

    config = _published(name)
    size: dict[str, Any] = (
        {"img_size": inputs.shape[1]} if config and config.fixed_input_size else {}
    )
    model = timm.create_model(name, pretrained, num_classes=0, in_chans=inputs.shape[0], **size)
    if isinstance(model, timm.models.VGG):
        # Its dense layers are sized for 224 pixels, and have no batch norm for SGD at 0.1.
        return nn.Sequential(model.features, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return model


def build_backbone(settings: Settings, inputs: Inputs) -> tuple[nn.Module, int]:
    """The backbone and the size of its features."""
    name = settings.model
    if not inputs.images and name != "mlp":
        raise ValueError(f"--model {name} takes images; feature vectors need --model mlp")
    model = OWN[name](inputs) if name in OWN else _timm(name, inputs, settings.pretrained)
    try:
        with torch.no_grad():
            dim = model.eval()(torch.zeros(1, *inputs.shape)).shape[1]
    except RuntimeError as error:
        raise ValueError(f"--model {name} cannot take inputs of {inputs.shape}: {error}") from error
    if settings.feature_dim:
        model = nn.Sequential(model, nn.Linear(dim, settings.feature_dim))
    return model.train(), settings.feature_dim or dim
