"""A timm backbone under timm's Mixup and torchvision's CutMix, with timm's EMA."""

import timm
import torch
from timm.data import Mixup
from timm.utils import ModelEmaV3
from torch import nn
from torchvision.transforms import v2

from student_ext import StudentLoss

CLASSES = 4

torch.manual_seed(0)
colours = torch.randn(CLASSES, 3, 1, 1)


def batch(rows):
    labels = torch.randint(CLASSES, (rows,))
    return colours[labels] + torch.randn(rows, 3, 16, 16) / 2, labels


# With no classes, a timm model returns its pooled features.
backbone = timm.create_model("test_resnet", num_classes=0)
model = nn.ModuleDict(
    {"backbone": backbone, "head": StudentLoss(CLASSES, backbone.head_hidden_size)}
)
ema = ModelEmaV3(model, decay=0.8)
optimizer = torch.optim.Adam(model.parameters(), 0.005)

# Both return weights [B, K], which the head takes as they are.
mixers = Mixup(0.2, cutmix_alpha=1.0, num_classes=CLASSES), v2.CutMix(num_classes=CLASSES)
for step in range(50):
    images, target = mixers[step % 2](*batch(16))
    model.head(model.backbone(images), target).backward()
    optimizer.step()
    optimizer.zero_grad()
    ema.update(model)

images, labels = batch(100)
_, classes = ema.module.head.topk(ema.module.backbone(images), 1)
accuracy = (classes[:, 0] == labels).float().mean().item()
print(f"accuracy of the averaged model: {accuracy:.0%}")
