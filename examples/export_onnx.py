"""Start the head from features, calibrate it, export it, and run it in onnxruntime."""

import tempfile
from pathlib import Path

import onnxruntime
import torch
from torch import nn

from student_ext import StudentLoss
from student_ext.export import Predictor

torch.manual_seed(0)
labels = torch.randint(10, (600,))
inputs = torch.randn(10, 32)[labels] + torch.randn(600, 32)
train, held_out, test = slice(0, 200), slice(200, 400), slice(400, 600)

backbone, head = nn.Linear(32, 24), StudentLoss(10, 24)
with torch.no_grad():
    features = backbone(inputs)
head.init_from_features(features[train], labels[train])
print(f"temperature {head.calibrate(features[held_out], labels[held_out]):.3f}")

model = nn.Sequential(backbone, Predictor(head, k=3)).eval()
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "model.onnx")
    torch.onnx.export(
        model,
        (inputs[:2],),
        path,
        input_names=["inputs"],
        output_names=["probabilities", "classes"],
        dynamic_shapes=({0: "batch"},),
    )
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    probabilities, classes = session.run(None, {"inputs": inputs[test].numpy()})

accuracy = (classes[:, 0] == labels[test].numpy()).mean()
print(f"accuracy {accuracy:.0%}, mean confidence {probabilities[:, 0].mean():.0%}")
