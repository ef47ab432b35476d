"""The files in examples/ run and beat their linear heads, and the manual's timm lines work."""

import random
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from student_ext import StudentLoss

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(monkeypatch):
    def run(name, *needs):
        for package in ("sklearn", *needs):
            pytest.importorskip(package)
        random.seed(0)
        np.random.seed(0)
        monkeypatch.syspath_prepend(ROOT / "examples")
        found = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        assert found["accuracy"]["student"] > max(0.85, found["accuracy"]["linear"])
        assert found["accuracy"]["linear"] > 0.6
        return found

    return run


def test_timm_with_mixup(run):
    run("timm_mixup.py", "timm")


def test_lightning(run):
    run("lightning_module.py", "lightning")


def test_huggingface_trainer(run):
    run("huggingface_trainer.py", "transformers", "accelerate")


def test_onnx(run):
    found = run("export_onnx.py", "onnxruntime", "onnxscript")
    want = found["head"].topk(found["backbone"](found["images"]), 3)
    np.testing.assert_allclose(found["probabilities"], want[0], rtol=1e-3, atol=1e-6)
    np.testing.assert_array_equal(found["classes"], want[1])


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_the_manuals_timm_lines(tmp_path, monkeypatch, name):
    timm = pytest.importorskip("timm")
    page = (ROOT / "docs/transformers.md").read_text().partition("## timm")[2]
    before, after = re.findall(r"```python\n(.*?)```", page, re.S)
    images, labels = torch.randn(6, 3, 160, 160), torch.arange(6) % 3
    images += torch.eye(3)[labels, :, None, None]
    scope = {"timm": timm, "torch": torch, "StudentLoss": StudentLoss, "name": name, "classes": 3}
    monkeypatch.chdir(tmp_path)
    exec(before.replace("pretrained=True", "pretrained=False"), scope)
    features = scope["backbone"].eval()(images)
    scope["head"].init_from_features(features, labels)
    want = scope["head"].logits(features).argmax(1)
    scope |= {"images": images, "labels": labels}
    exec(after, scope)
    got = scope["model"].eval()(images)
    torch.testing.assert_close(got, scope["linear"](features))
    assert torch.equal(got.argmax(1), want) and len(want.unique()) > 1
