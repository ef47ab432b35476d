"""Every preset, end to end with its own model, on a small tree in its data set's layout."""

from dataclasses import replace

import numpy as np
import pytest

from student_ext import StudentLoss, bases
from student_ext.data import Data, Split, load
from student_ext.train.defaults import resolve
from student_ext.train.presets import PRESETS, base_of, with_preset
from student_ext.train.report.published import published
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
    settings = with_preset(given)
    assert (settings.margin, settings.center_weight) == (margin, center_weight)


def test_a_preset_brings_the_published_arguments_of_a_base_loss():
    assert base_of(with_preset({"preset": "webvision", "base": "sce"})) == bases.SCE(6, 0.1)
    assert base_of(with_preset({"preset": "webvision", "base": "sce:1:2"})) == bases.SCE(1, 2)
    assert base_of(with_preset({"base": "sce"})) == "sce"


def test_defaults_follow_the_data_and_not_the_noise(tmp_path):
    def defaults(path, **given):
        settings = resolve(with_preset(given), load(path))
        return settings.model, settings.img_size, settings.augment, settings.margin

    grey = layouts.mnist(tmp_path / "grey")
    assert defaults(grey) == defaults(grey, noise="symmetric:0.8") == ("cnn2", 28, "crop", None)
    assert defaults(layouts.npz(tmp_path / "a.npz", 11)) == ("cnn6", 16, "crop", None)
    assert defaults(grey, form="bounded")[3] == 0.3
    assert defaults(layouts.npz(tmp_path / "b.npz", vectors=True))[0] == "mlp"


DINO = "vit_small_patch14_dinov2.lvd142m"


@pytest.mark.parametrize(
    "given, wanted",
    [
        ({}, (DINO, True, False, "none", 0.2)),
        ({"fine_tune": True}, (DINO, True, True, "crop", 0.1)),
        ({"augment": "crop-flip"}, (DINO, True, True, "crop-flip", 0.1)),
        ({"pretrained": False}, ("resnet18", False, False, "crop", 0.1)),
        ({"model": "resnet50"}, ("resnet50", False, False, "crop", 0.1)),
        ({"model": "resnet50", "pretrained": True}, ("resnet50", True, True, "crop", 0.1)),
        ({"model": "resnet50", "fine_tune": False}, ("resnet50", True, False, "none", 0.2)),
        ({"encoder": "resnet50"}, ("resnet50", True, False, "none", 0.2)),
        ({"model": "hf-hub:timm/x"}, ("hf-hub:timm/x", True, False, "none", 0.2)),
    ],
)
def test_photos_start_from_a_frozen_encoder_and_the_rest_is_one_flag_away(tmp_path, given, wanted):
    photos = load(layouts.class_folders(tmp_path, per_class=2, test=0, size=80))
    s = resolve(with_preset(given), photos)
    assert (s.model, s.pretrained, s.fine_tune, s.augment, s.hold_out) == wanted


@pytest.mark.parametrize(
    "preset, values",
    [
        ("mnist", ("paper-cnn2", "adam", 0.001, 0.001, 128, 50, 0.3, "none")),
        ("cifar10", ("paper-cnn6", "adam", 0.001, 1e-4, 128, 120, 0.1, "paper-cifar10")),
        ("cifar100", ("paper-resnet34", "adam", 0.001, 1e-5, 128, 200, 0.05, "paper-cifar100")),
        ("animal10n", ("vgg19_bn", "sgd", 0.1, 0.001, 128, 200, 0.01, "crop-flip")),
        ("webvision", ("inception_resnet_v2", "sgd", 0.01, 5e-4, 32, 200, 0.01, "crop-flip")),
    ],
)
def test_presets_hold_the_authors_values(preset, values):
    s = resolve(with_preset({"preset": preset}), sized([10, 10]))
    assert (s.model, s.opt, s.lr, s.weight_decay, s.batch_size, s.epochs) == values[:6]
    assert (s.margin, s.augment, s.center_weight, s.form) == (*values[6:], 0.05, "bounded")


def sized(counts, test=10, kind="npz"):
    labels = np.repeat(np.arange(len(counts)), counts)
    images = np.broadcast_to(np.zeros((8, 8), np.uint8), (len(labels), 8, 8))
    train = Split(np.arange(len(labels)), labels, labels, images)
    tests = {"test": train.subset(np.arange(test))}
    return Data(train, [str(label) for label in range(len(counts))], kind, tests)


def test_without_a_preset_the_form_is_the_heads_own():
    data = sized([2] * 1000)
    settings = resolve(with_preset({"opt": "sgd"}), data)
    assert settings.form == StudentLoss(2, 2).form
    assert settings.paper_epochs == (settings.form == "bounded")


def test_a_figure_is_published_only_for_its_own_set_up():
    mnist = sized([5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949])

    def figure(data=mnist, ranks=1, **given):
        given = {"preset": "mnist", "noise": "symmetric:0.6"} | given
        return published(resolve(with_preset(given), data), data, ranks)

    assert figure() == figure(seed=3, backend="eager", margin=0.3) == 97.76
    assert figure(noise="asymmetric-mnist:0.4") == 89.18
    assert figure(head="linear") == 50.13
    assert figure(base="sce:0.01:1") == 98.21
    assert figure(base="js:0.9", head="linear") == 93.43
    assert figure(sized([5000] * 10), preset="cifar10", base="sce") == 80.68
    assert figure(sized([5000] * 10), preset="cifar10", noise="asymmetric:0.4") is None
    web = sized([65_895] + [1] * 49, kind="webvision-mini")
    assert figure(web, preset="webvision", noise="none", base="sce") == 79.04
    for other in (
        {"base": "sce"}, {"base": "jnpl"}, {"epochs": 20}, {"margin": 0.1}, {"form": "paper"},
        {"select": True}, {"noise": "symmetric:0.5"}, {"noise": "asymmetric-cifar10:0.4"},
        {"preset": ""}, {"ranks": 2}, {"data": sized([6000] * 10)},
        {"data": replace(mnist, train=mnist.train.subset(np.arange(10_000)))},
    ):  # fmt: skip
        assert figure(**other) is None, other
