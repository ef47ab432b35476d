"""The published set-ups, and the defaults that depend on the data."""

from __future__ import annotations

from typing import Any

from student_ext import bases
from student_ext.data import Data, noise

from .inputs import look_at
from .models import default_size
from .settings import Settings

_ADAM = {"opt": "adam", "lr": 1e-3, "weight_decay": 5e-4, "batch_size": 128}
_REAL = {"opt": "sgd", "epochs": 200, "margin": 0.01, "augment": "crop-flip", "cutmix": 1.0}
_WEBVISION = _REAL | {"model": "inception_resnet_v2", "img_size": 299, "lr": 0.01, "batch_size": 32}
_GREY = _ADAM | {"model": "cnn2", "epochs": 50, "augment": "none"}
_CIFAR = _ADAM | {"augment": "crop-flip"}
_SELF_FILTERING = {
    "head": "linear", "opt": "sgd", "lr": 0.02, "batch_size": 32, "epochs": 100,
    "augment": "crop-flip", "select": True, "reg_weight": 0.1, "warmup_reg_weight": 0.5,
}  # fmt: skip

PRESETS: dict[str, dict[str, Any]] = {
    "mnist": _GREY | {"model": "paper-cnn2", "weight_decay": 1e-3, "margin": 0.3},
    "mnist-2d": _GREY | {"feature_dim": 2, "margin": 0.3},
    "omniglot": _GREY | {"model": "cnn3", "epochs": 15, "margin": 0.01},
    "cifar10": _CIFAR | {"model": "paper-cnn6", "epochs": 120, "margin": 0.1},
    "cifar100": _CIFAR | {"model": "cifar-resnet34", "epochs": 200, "margin": 0.05},
    "animal10n": _REAL | {"model": "vgg19_bn", "img_size": 64, "lr": 0.1, "weight_decay": 1e-3},
    "webvision": _WEBVISION | {"dataset": "webvision-mini"},
    "webvision-full": _WEBVISION | {"dataset": "webvision"},
    "sft-cifar10": _SELF_FILTERING | {"model": "cifar-resnet18", "select_after": 10},
    "sft-cifar100": _SELF_FILTERING | {"model": "cifar-resnet34", "select_after": 30},
}

# The arguments that the Student loss's authors give a base loss under their head.
_LARGE_BASES = {"gce": "gce:0.001", "sce": "sce:6:0.1"}
_PUBLISHED_BASES = dict.fromkeys(
    ("cifar100", "animal10n", "webvision", "webvision-full"), _LARGE_BASES
) | {"cifar10": {"gce": "gce:0.01", "sce": "sce:0.1:1"}}


def preset_values(given: dict[str, Any]) -> dict[str, Any]:
    """The given settings on top of their preset's."""
    name = given.get("preset", "")
    if not name:
        return dict(given)
    if name not in PRESETS:
        raise ValueError(f"--preset must be one of {', '.join(PRESETS)}, got {name!r}")
    return PRESETS[name] | _for_noise(name, given) | given


def check(given: dict[str, Any]) -> None:
    """Refuse a bad value before any data is read."""
    chosen: dict[str, Any] = {"select_after": 1, **preset_values(given)}
    settings = Settings(**chosen)
    noise.parse(settings.noise)
    base_of(settings)


def base_of(settings: Settings) -> bases.BaseLike:
    """A name as it is, or the object that "sce:6:0.1", or a name in this preset, stands for."""
    spec = settings.base
    if (settings.head, settings.form) == ("student", "bounded"):
        spec = _PUBLISHED_BASES.get(settings.preset, {}).get(spec, spec)
    name, *arguments = spec.split(":")
    if name not in bases.NAMES:
        raise ValueError(f"--base must be one of {', '.join(bases.NAMES)}, got {name!r}")
    if not arguments:
        return name
    try:
        return type(bases.default(name, 10, "linear"))(*map(float, arguments))
    except (TypeError, ValueError) as error:
        raise ValueError(f"--base {spec}: {error}") from error


def _for_noise(preset: str, given: dict[str, Any]) -> dict[str, float]:
    """The paper lowers the margin and the center weight under its heaviest noise."""
    if given.get("noise", "none") == "none":
        return {}
    kind, rate = noise.parse(given["noise"])
    if kind == "symmetric":
        if preset.startswith("mnist") and rate > 0.6:
            return {"margin": 0.1, "center_weight": 0.01}
        if (preset == "cifar10" and rate > 0.6) or (preset == "cifar100" and rate > 0.4):
            return {"margin": 0.01, "center_weight": 0.001}
    elif preset == "cifar100" and given.get("base") not in ("apl", "js"):
        return {"margin": 0.01, "center_weight": 0.005}
    return {}


def resolve(given: dict[str, Any], data: Data) -> Settings:
    """Settings from what was given, else the preset, else what suits the data."""
    chosen = preset_values(given)
    classes, epochs = len(data.classes), chosen.get("epochs", Settings.epochs)
    suited: dict[str, Any] = {
        "margin": 0.3 if classes <= 10 else 0.1,
        "select_after": max(1, epochs // 5),
    }
    if chosen.get("opt") == "sgd":
        suited["lr"] = 0.1
        if classes >= 1000:  # the bounded form's gradient is too weak at first for SGD
            suited["paper_epochs"] = min(1.0, epochs / 3)
    if chosen.get("pretrained"):
        suited["lr"] = suited.get("lr", Settings.lr) / 10
    return Settings(**suited | _for_inputs(chosen, data) | chosen)


def _for_inputs(chosen: dict[str, Any], data: Data) -> dict[str, Any]:
    if not data.train.has_images:
        return {"model": "mlp"}
    grey, side = look_at(data.train)
    small = (chosen.get("img_size") or side) <= 64
    own = small and not chosen.get("pretrained")
    model = chosen.get("model") or (("cnn2" if grey else "cnn6") if own else "resnet18")
    return {
        "model": model,
        "img_size": side if own else default_size(model),
        "augment": "crop" if grey and side <= 64 else "crop-flip",
    }
