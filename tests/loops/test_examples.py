"""The files in examples/ run, and their models learn."""

import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from student_ext import StudentLoss

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *needs):
    for package in needs:
        pytest.importorskip(package)
    random.seed(0)
    np.random.seed(0)
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_timm_with_mixup_and_cutmix():
    assert run("timm_mixup.py", "timm", "torchvision")["accuracy"] > 0.9


def test_lightning():
    assert run("lightning_module.py", "lightning")["accuracy"] > 0.9


def test_huggingface_trainer(tmp_path):
    found = run("huggingface_trainer.py", "transformers", "accelerate")
    model, loaded, tagger = found["model"].cpu(), found["loaded"].cpu(), found["Tagger"]
    assert found["accuracy"] > 0.95
    assert loaded.head.form == "paper"
    torch.testing.assert_close(loaded.head.state_dict(), model.head.state_dict(), rtol=0, atol=0)

    model.save_pretrained(tmp_path / "whole")
    half = tagger.from_pretrained(tmp_path / "whole", dtype=torch.bfloat16).head
    assert (half.form, half.means.dtype) == ("paper", torch.bfloat16)

    model.bert.save_pretrained(tmp_path / "backbone")
    new = tagger.from_pretrained(tmp_path / "backbone").head
    bound = StudentLoss(5, 32).means.abs().max()
    assert (new.form, new.temperature) == ("tempered", 1) and not new.tally.any()
    assert 0.8 * bound < new.means.abs().max() < 1.2 * bound


def test_onnx():
    found = run("export_onnx.py", "onnxruntime", "onnxscript")
    want = found["head"].topk(found["features"][found["test"]], 3)
    np.testing.assert_allclose(found["probabilities"], want[0], rtol=1e-3, atol=1e-6)
    np.testing.assert_array_equal(found["classes"], want[1])
    assert found["accuracy"] > 0.85
