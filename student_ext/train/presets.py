"""The published set-ups."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from student_ext import bases
from student_ext.data import InputError, noise

from .settings import Settings

_PAPER = {"form": "bounded", "center_weight": 0.05, "hold_out": 0.0}
_ADAM = _PAPER | {"opt": "adam", "lr": 1e-3, "batch_size": 128}
_GREY = _ADAM | {"model": "cnn2", "epochs": 50, "augment": "none", "weight_decay": 5e-4}
_REAL = _PAPER | {
    "opt": "sgd", "epochs": 200, "margin": 0.01, "augment": "crop-flip", "cutmix": 1.0,
}  # fmt: skip
_WEBVISION = _REAL | {"model": "inception_resnet_v2", "img_size": 299, "lr": 0.01, "batch_size": 32}
_SELF_FILTERING = _PAPER | {
    "head": "linear", "opt": "sgd", "lr": 0.02, "batch_size": 32, "epochs": 100,
    "augment": "crop-flip", "select": True, "select_interval": 1, "reg_weight": 0.1,
    "warmup_reg_weight": 0.5,
}  # fmt: skip

PRESETS: dict[str, dict[str, Any]] = {
    "mnist": _GREY | {"model": "paper-cnn2", "weight_decay": 1e-3, "margin": 0.3},
    "mnist-2d": _GREY | {"feature_dim": 2, "margin": 0.3},
    "omniglot": _GREY | {"model": "cnn3", "epochs": 15, "margin": 0.01},
    "cifar10": _ADAM | {
        "model": "paper-cnn6", "epochs": 120, "margin": 0.1, "weight_decay": 1e-4,
        "augment": "paper-cifar10",
    },
    "cifar100": _ADAM | {
        "model": "paper-resnet34", "epochs": 200, "margin": 0.05, "weight_decay": 1e-5,
        "augment": "paper-cifar100",
    },
    "animal10n": _REAL | {"model": "vgg19_bn", "img_size": 64, "lr": 0.1, "weight_decay": 1e-3},
    "webvision": _WEBVISION | {"dataset": "webvision-mini"},
    "webvision-full": _WEBVISION | {"dataset": "webvision"},
    "sft-cifar10": _SELF_FILTERING | {"model": "cifar-resnet18", "select_after": 10},
    "sft-cifar100": _SELF_FILTERING | {"model": "cifar-resnet34", "select_after": 30},
}  # fmt: skip

# The arguments that the Student loss's authors give a base loss under their head.
_LARGE_BASES = {"gce": "gce:0.001", "sce": "sce:6:0.1"}
_PUBLISHED_BASES = dict.fromkeys(
    ("cifar100", "animal10n", "webvision", "webvision-full"), _LARGE_BASES
) | {"cifar10": {"gce": "gce:0.01", "sce": "sce:0.1:1"}}


def with_preset(given: dict[str, Any]) -> Settings:
    """The given settings on top of their preset's. A bad value is refused, with no data read."""
    name = given.get("preset", "")
    if name and name not in PRESETS:
        raise InputError(f"--preset must be one of {', '.join(PRESETS)}, got {name!r}")
    for key in given.keys() - {option.name for option in fields(Settings)}:
        raise InputError(f"there is no setting {key!r}; see `student-ext train --help`")
    settings = Settings(**PRESETS.get(name, {}) | _for_noise(name, given) | given)
    base_of(settings)
    return settings


def base_of(settings: Settings) -> bases.BaseLike:
    """A name as it is, or the object that "sce:6:0.1", or a name in this preset, stands for."""
    spec = settings.base
    if (settings.head, settings.form) == ("student", "bounded"):
        spec = _PUBLISHED_BASES.get(settings.preset, {}).get(spec, spec)
    name, *arguments = spec.split(":")
    if name not in bases.NAMES:
        raise InputError(f"--base must be one of {', '.join(bases.NAMES)}, got {name!r}")
    if not arguments:
        return name
    try:
        return type(bases.default(name, 10, "linear"))(*map(float, arguments))
    except (TypeError, ValueError) as error:
        raise InputError(f"--base {spec}: {error}") from error


def _for_noise(preset: str, given: dict[str, Any]) -> dict[str, Any]:
    """The paper lowers the margin and the center weight under its heaviest noise."""
    kind, rate = noise.parse(given.get("noise", "none"))
    if kind == "symmetric":
        if preset.startswith("mnist") and rate > 0.6:
            return {"margin": 0.1, "center_weight": 0.01}
        if (preset == "cifar10" and rate > 0.6) or (preset == "cifar100" and rate > 0.4):
            return {"margin": 0.01, "center_weight": 0.001}
    elif preset == "cifar100" and given.get("base", "").partition(":")[0] not in ("apl", "js"):
        return {"margin": 0.01, "center_weight": 0.005}
    return {}
