"""Train the head, calibrate it, export it, and run it in onnxruntime."""

import tempfile
from pathlib import Path

import noisy_digits
import onnxruntime
import torch
from noisy_digits import CLASSES, LinearLoss
from torch import nn
from torch.utils.data import DataLoader

from student_ext import StudentLoss
from student_ext.export import Predictor

train, held_out, test = noisy_digits.load()
images, labels = test.tensors


def fit(kind):
    torch.manual_seed(0)
    backbone, head = noisy_digits.backbone(32), kind(CLASSES, 32)
    optimizer = torch.optim.Adam([*backbone.parameters(), *head.parameters()], 1e-3)
    for _ in range(20):
        for inputs, target in DataLoader(train, 100, shuffle=True):
            head(backbone(inputs), target).backward()
            optimizer.step()
            optimizer.zero_grad()
    return backbone.eval(), head


backbone, head = fit(LinearLoss)
accuracy = {"linear": (head.logits(backbone(images)).argmax(1) == labels).float().mean().item()}

backbone, head = fit(StudentLoss)
head.calibrate(backbone(held_out.tensors[0]), held_out.tensors[1])
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "model.onnx")
    torch.onnx.export(
        nn.Sequential(backbone, Predictor(head, k=3)).eval(),
        (images[:2],),
        path,
        input_names=["images"],
        output_names=["probabilities", "classes"],
        dynamic_shapes=({0: "batch"},),
    )
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    probabilities, classes = session.run(None, {"images": images.numpy()})
accuracy["student"] = (classes[:, 0] == labels.numpy()).mean()

print("accuracy: linear head {linear:.1%}, Student head {student:.1%}".format(**accuracy))
print(f"mean confidence of the exported model: {probabilities[:, 0].mean():.1%}")
