"""Cases in which a convolutional network learns from scratch."""

import io
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from bench.accuracy.problem import Problem, adam, mislabelled, recall_at_1, sgd
from student_ext.loss.precision import cpu_has_bf16
from student_ext.train.architecture.backbones import OWN


class Convolutional(nn.Sequential):
    """Takes bytes [B, H, W, C], and returns float32. With `amp`, it may run in bfloat16."""

    def __init__(self, *layers: nn.Module, amp: bool = True) -> None:
        super().__init__(*layers)
        self.amp = amp and cpu_has_bf16()

    def forward(self, pixels: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.amp):
            return super().forward((pixels.permute(0, 3, 1, 2) - 120.0) / 68).float()


class ShiftAndMirror(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        padded, side = F.pad(x, (4, 4, 4, 4)).permute(0, 2, 3, 1), torch.arange(x.shape[-1])
        down, across = torch.randint(9, (2, len(x), 1)) + side
        across = torch.where(torch.rand(len(x), 1) < 0.5, across, across.flip(1))
        samples = torch.arange(len(x))[:, None, None]
        return padded[samples, down[:, :, None], across[:, None, :]].permute(0, 3, 1, 2)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


class Stage(nn.Module):
    """Halves the picture, doubles the channels, and adds a residual block."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        width = 2 * inputs
        self.down = nn.Sequential(*_convolution(inputs, width, 2), nn.ReLU())
        self.block = nn.Sequential(
            *_convolution(width, width), nn.ReLU(), *_convolution(width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return F.relu(x + self.block(x))


def resnet(file: Path, labels: str) -> Problem:
    """A narrow ResNet-10 on half of CIFAR-100, which stays far from fitting its labels."""
    arrays = np.load(file)
    files = (io.BytesIO(arrays[f"sheet{j}"].tobytes()) for j in range(6))
    sheets = np.stack([np.asarray(Image.open(file)) for file in files])
    x = torch.tensor(sheets).view(600, 32, 100, 32, 3).transpose(1, 2).flatten(0, 1)
    y, y_test = (torch.tensor(arrays[name]).long() for name in (labels, "test"))

    def body() -> nn.Module:
        stem = ShiftAndMirror(), *_convolution(3, 16, 2), nn.ReLU()
        layers = *stem, *map(Stage, (16, 32, 64)), nn.AvgPool2d(2), nn.Flatten()
        return Convolutional(*layers, amp=False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    train, test = (x[:25_000], y[:25_000]), (x[50_000:], y_test)
    return Problem(train, test, 100, 128, body, sgd(0.1, True), 128, 15, rates=(1,), warmup=1 / 15)


def _grey(file: Path) -> list[Tensor]:
    arrays = np.load(file)
    x, y, x_test, y_test = (
        torch.tensor(arrays[name]) for name in ("x_train", "y_train", "x_test", "y_test")
    )
    return [x[..., None], y.long(), x_test[..., None], y_test.long()]


def mnist(file: Path) -> Problem:
    """The paper's network on 10,000 digits with 60% wrong labels and no augmentation."""
    x, y, *test = _grey(file)

    def body() -> nn.Module:
        return Convolutional(OWN["paper-cnn2"]((1, 28, 28)))

    train = x[:10_000], mislabelled(y[:10_000], 10, 0.6)
    return Problem(train, (test[0], test[1]), 10, 128, body, adam(1e-3, 1e-3), 128, 20, rates=(1,))


def retrieval(file: Path, wrong: float) -> Problem:
    """1,000 of Omniglot's characters train, and the embeddings of the other 623 are scored."""
    x, y, x_test, y_test = _grey(file)
    x, y = torch.cat([x, x_test]), torch.cat([y, y_test])
    y = torch.randperm(int(y.max()) + 1, generator=torch.Generator().manual_seed(0))[y]

    def body() -> nn.Module:
        layers: list[nn.Module] = []
        for inputs, outputs in ((1, 16), (16, 32), (32, 64)):
            layers += [*_convolution(inputs, outputs), nn.MaxPool2d(2), nn.ReLU()]
        return Convolutional(*layers, nn.Flatten(), nn.Linear(576, 128), nn.BatchNorm1d(128))

    train, test = (x[y < 1000], mislabelled(y[y < 1000], 1000, wrong)), (x[y >= 1000], y[y >= 1000])
    return Problem(train, test, 1000, 128, body, adam(3e-3), 128, 10, recall_at_1, rates=(1,))
