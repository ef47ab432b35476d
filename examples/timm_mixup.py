"""Train a timm model under timm's Mixup and EMA, and end with a checkpoint that timm loads."""

import tempfile
from pathlib import Path

import noisy_digits
import timm
import torch
from noisy_digits import CLASSES, LinearLoss
from timm.data import Mixup
from timm.utils import ModelEmaV3
from torch import nn
from torch.utils.data import DataLoader

from student_ext import StudentLoss

NAME = "test_resnet"
train, held_out, test = noisy_digits.load()
images, labels = test.tensors


def fit(kind):
    torch.manual_seed(0)
    # With no classes, a timm model returns its pooled features.
    backbone = timm.create_model(NAME, in_chans=1, num_classes=0)
    model = nn.ModuleDict({"backbone": backbone, "head": kind(CLASSES, backbone.head_hidden_size)})
    ema, optimizer = ModelEmaV3(model, decay=0.9), torch.optim.Adam(model.parameters(), 3e-3)
    mixup = Mixup(
        0.2, num_classes=CLASSES
    )  # gives weights [B, K], which the head takes as they are
    for _ in range(10):
        for batch in DataLoader(train, 100, shuffle=True):
            inputs, target = mixup(*batch)
            model.head(backbone(inputs), target).backward()
            optimizer.step()
            optimizer.zero_grad()
            ema.update(model)
    return ema.module.backbone, ema.module.head


backbone, head = fit(LinearLoss)
accuracy = {"linear": (head.logits(backbone(images)).argmax(1) == labels).float().mean().item()}

backbone, head = fit(StudentLoss)
linear = head.to_linear(backbone(held_out.tensors[0]), held_out.tensors[1])
backbone.reset_classifier(CLASSES)
backbone.get_classifier().load_state_dict(linear.state_dict())
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "model.pth")
    torch.save(backbone.state_dict(), path)
    served = timm.create_model(NAME, in_chans=1, num_classes=CLASSES, checkpoint_path=path).eval()
accuracy["student"] = (served(images).argmax(1) == labels).float().mean().item()

print("accuracy: linear head {linear:.1%}, Student head {student:.1%}".format(**accuracy))
