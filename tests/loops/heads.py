"""Heads and models for these tests."""

import torch
from torch import nn

from student_ext import StudentLoss


def head_of(case, engine=None, **options):
    """A head with the case's means, and its dof as the raw parameter."""
    if engine is not None:
        options = {"backend": engine.backend, "device": engine.device, **options}
    head = StudentLoss(*case.means.shape, dtype=case.means.dtype, **options)
    with torch.no_grad():
        head.means.copy_(case.means)
        head.raw_dof.copy_(case.dof)
    return head


class Model(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.backbone = nn.Linear(head.dim, head.dim, device=head.means.device)
        self.head = head

    def forward(self, inputs, target):
        return self.head(self.backbone(inputs), target)


def take_gradients(model):
    gradients = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    return gradients
