"""Every preset, end to end with its own model, on a small tree in its data set's layout."""

import json

import pytest

from student_ext import bases
from student_ext.data import load
from student_ext.train.presets import PRESETS, base_of, preset_values, resolve
from student_ext.train.settings import Settings
from tests import layouts


def arguments(preset, root, monkeypatch):
    if preset.startswith("mnist"):
        return [layouts.mnist(root), "--noise asymmetric:0.4"]
    if preset == "omniglot":
        return [layouts.npz(root / "omniglot.npz", test=3)]
    if preset == "animal10n":
        return [layouts.animal10n(root), "--img-size 32"]
    if preset.startswith("webvision"):
        imagenet = layouts.imagenet_val(root / "imagenet")
        # The two presets differ in their data alone, so the large model runs once.
        model = "--img-size 75" if preset == "webvision" else "--img-size 32 --model test_resnet"
        return [layouts.webvision(root / "webvision"), "--test-data", imagenet, model]
    classes = 100 if preset.endswith("100") else 10
    data = [layouts.cifar(root, classes, monkeypatch, test=2), "--img-size 8"]
    if preset == "cifar10":
        return [*data, "--labels", f"{layouts.cifar_n(root / 'human.pt')}:worse_label"]
    if preset == "cifar100":
        return [*data, "--noise asymmetric:0.4"]
    return [*data, "--noise instance:0.4 --epochs 2 --select-after 1"]


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_runs(train, preset, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    data, *flags = arguments(preset, tmp_path / "data", monkeypatch)
    metrics = train(data, "--preset", preset, "--epochs 1 --train-size 6", *flags)
    assert 0 <= metrics["test_accuracy"] <= metrics["test_top5"] <= 100 and metrics["loss"] > 0
    assert ("imagenet_accuracy" in metrics) == preset.startswith("webvision")
    assert ("selection_f1" in metrics) == preset.startswith("sft")
    stored = json.loads((tmp_path / "run/settings.json").read_text())
    for key, value in PRESETS[preset].items():
        if key not in ("epochs", "img_size", "select_after", "margin", "model"):
            assert stored[key] == value
    (tmp_path / "run/checkpoint.pt").unlink()  # hundreds of megabytes


@pytest.mark.parametrize(
    "given, margin, center_weight",
    [
        ({"preset": "mnist", "noise": "symmetric:0.6"}, 0.3, 0.05),
        ({"preset": "mnist", "noise": "symmetric:0.8"}, 0.1, 0.01),
        ({"preset": "mnist", "noise": "symmetric:0.8", "margin": 0.5}, 0.5, 0.01),
        ({"preset": "cifar100", "noise": "symmetric:0.6"}, 0.01, 0.001),
        ({"preset": "cifar100", "noise": "asymmetric:0.2"}, 0.01, 0.005),
        ({"preset": "cifar100", "noise": "asymmetric:0.2", "base": "js"}, 0.05, 0.05),
    ],
)
def test_presets_follow_the_paper_by_noise_and_yield_to_flags(given, margin, center_weight):
    settings = Settings(**preset_values(given))
    assert (settings.margin, settings.center_weight) == (margin, center_weight)


def test_a_preset_brings_the_published_arguments_of_a_base_loss():
    assert base_of(Settings(preset="webvision", base="sce")) == bases.SCE(6, 0.1)
    assert base_of(Settings(preset="webvision", base="sce:1:2")) == bases.SCE(1, 2)
    assert base_of(Settings(base="sce")) == "sce"


def test_defaults_follow_the_data_and_not_the_noise(tmp_path):
    def defaults(path, **given):
        settings = resolve(given, load(path))
        return settings.model, settings.img_size, settings.augment, settings.margin

    grey = layouts.mnist(tmp_path / "grey")
    assert defaults(grey) == defaults(grey, noise="symmetric:0.8") == ("cnn2", 28, "crop", 0.3)
    assert defaults(grey, pretrained=True)[:2] == ("resnet18", 224)
    assert defaults(layouts.npz(tmp_path / "a.npz", 11)) == ("cnn6", 16, "crop-flip", 0.1)
    assert defaults(layouts.class_folders(tmp_path / "large", size=80))[:2] == ("resnet18", 224)
    assert defaults(layouts.npz(tmp_path / "b.npz", vectors=True))[0] == "mlp"
