"""Whole training steps of a ResNet-50 on synthetic images, under our head and a linear one."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.contenders import Contender, Entry, student_head, training_step
from bench.problem import Problem, Setting, Shape
from bench.steps import RATE, optimised

IMAGE_SIZE = 224


def resnet(problem: Problem, backend: str | None) -> Entry:
    from torchvision.models import resnet50

    batch, _, dim = problem.shape
    with torch.device(problem.setting.device):
        body, images = resnet50(num_classes=dim), torch.randn(batch, 3, IMAGE_SIZE, IMAGE_SIZE)
    if dim == body.fc.in_features:
        body.fc = nn.Identity()
    body.to(memory_format=torch.channels_last)
    images = images.contiguous(memory_format=torch.channels_last)
    head = student_head(problem, backend) if backend else None

    def loss_of(labels: Tensor) -> Tensor:
        body.zero_grad()
        if head is not None:
            return head(body(images), labels)
        return F.cross_entropy(F.linear(body(images), problem.means, problem.bias), labels)

    trained = [*body.parameters(), problem.means, problem.raw_dof if backend else problem.bias]
    optimizer = torch.optim.SGD(trained, RATE, momentum=0.9, fused=True)
    return optimised(problem, training_step(problem, loss_of), optimizer)


def networks(shape: Shape, setting: Setting) -> dict[str, Contender]:
    return {b or "linear": functools.partial(resnet, backend=b) for b in (None, *setting.backends)}
