"""Whole training steps of a ResNet-50 on synthetic images, under our head and a linear one."""

import torch
import torch.nn.functional as F
from torch import nn

from bench.measure import Result, Step, interleave, recording_failure
from bench.problem import Setting, Shape
from student_ext import StudentLoss

DIM = 2048


def compare(shape: Shape, setting: Setting, image_size: int = 224) -> list[Result]:
    results = {name: Result(name, str(shape)) for name in ("linear", "student")}
    with recording_failure(*results.values()):
        for name, timing in interleave(
            _steps(shape, setting, image_size), results, setting
        ).items():
            results[name].wall = timing
    return list(results.values())


def _steps(shape: Shape, setting: Setting, image_size: int) -> dict[str, Step]:
    from torchvision.models import resnet50

    torch.manual_seed(0)
    with torch.device(setting.device):
        body, head = resnet50(), StudentLoss(shape.classes, DIM)
        bias = nn.Parameter(torch.zeros(shape.classes))
        images = torch.randn(shape.batch, 3, image_size, image_size)
        labels = torch.randint(shape.classes, (shape.batch,))
    body.fc = nn.Identity()
    body.to(memory_format=torch.channels_last)
    images = images.contiguous(memory_format=torch.channels_last)
    # A group each, as fused SGD starts a group's momentum all at once.
    groups = [[*body.parameters(), head.means], [head.raw_dof], [bias]]
    optimizer = torch.optim.SGD([{"params": g} for g in groups], 1e-3, momentum=0.9, fused=True)

    def step(student: bool) -> None:
        with setting.precision():
            features = body(images)
            if student:
                loss = head(features, labels)
            else:  # on the means, so that both heads fit in memory at once
                loss = F.cross_entropy(F.linear(features, head.means, bias), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"linear": lambda: step(False), "student": lambda: step(True)}
