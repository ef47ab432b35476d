"""The settings that come from the data."""

from __future__ import annotations

import math
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from student_ext.data import Data, InputError
from student_ext.encoders import default_encoder

from .architecture.backbones import default_size
from .inputs.preprocessing import SMALL, look_at
from .settings import Settings

_TESTED = 0.1  # samples tested for each one trained on; a test takes a third of the work
_MOST_HELD = 10_000  # samples
_FINE_TUNED = 100_000  # samples from which an encoder is fine-tuned unasked


def resolve(settings: Settings, data: Data) -> Settings:
    """`settings` with a value that suits the data for every None."""
    for rule in (_model, _head, _optimiser, _testing):
        suited = rule(settings, data).items()
        settings = replace(settings, **{k: v for k, v in suited if getattr(settings, k) is None})
    if settings.pretrained:
        settings = replace(settings, encoder=settings.model)
    _refuse_mismatch(settings, data)
    return settings


def frozen_start(settings: Settings, data: Data) -> Settings:
    """Those of the run on frozen features from which a fine-tuning run starts."""
    names = [option.name for option in fields(Settings) if option.metadata.get("group") == "Head"]
    names += ["seed", "encoder", "feature_dim", "amp"]
    kept = {name: getattr(settings, name) for name in names}
    return resolve(replace(Settings(fine_tune=False, **kept), paper_epochs=0.0), data)


def _model(settings: Settings, data: Data) -> dict[str, Any]:
    split, name = data.train, settings.encoder or settings.model
    grey, side = look_at(split) if split.has_images else (False, 0)
    texts = split.texts is not None
    pretrained = settings.pretrained
    if pretrained is None:  # a plain name is an architecture, as in timm
        weights = name and (":" in name or "/" in name or Path(name, "config.json").exists())
        asked = settings.encoder or settings.fine_tune is not None or weights
        pretrained = bool(asked or texts or (not name and side > SMALL))
    if pretrained:
        augmented = settings.augment not in (None, "none")
        fine_tune = settings.fine_tune
        if fine_tune is None:
            fine_tune = bool(settings.pretrained or augmented or len(split) >= _FINE_TUNED)
        name = name or default_encoder(split)
        size = 0  # the encoder's
    else:
        small = (settings.img_size or side) <= SMALL
        own = "mlp" if not split.has_images else "cnn2" if grey else "cnn6"
        name = name or ("resnet18" if split.has_images and not small else own)
        fine_tune, size = False, side if small else default_size(name)
    return {
        "model": name,
        "pretrained": pretrained,
        "fine_tune": fine_tune,
        "img_size": size,
        # No flip: a mirror image may belong to another class.
        "augment": "crop" if split.has_images and (fine_tune or not pretrained) else "none",
    }


def _head(settings: Settings, data: Data) -> dict[str, Any]:
    if settings.tempered:  # its margin and center weight stay None, which leaves them to the head
        return {"form": "tempered"}
    margin = 0.3 if len(data.classes) <= 10 else 0.1
    return {"form": "tempered", "margin": margin, "center_weight": 0.05}


def _optimiser(settings: Settings, data: Data) -> dict[str, Any]:
    sgd = settings.opt == "sgd"
    if settings.frozen:
        suited = {"epochs": 20, "batch_size": 64, "lr": 1e-3, "weight_decay": 0.05}
    elif settings.fine_tune:
        suited = {"epochs": 5, "batch_size": 32, "lr": 2e-5, "weight_decay": 0.05}
    else:
        suited = {"epochs": 20, "batch_size": 128, "lr": 1e-3, "weight_decay": 5e-4}
    if sgd:
        suited |= {"lr": suited["lr"] * (10 if settings.pretrained else 100), "weight_decay": 5e-4}
    # With many classes, the bounded form's gradient is too weak at first for SGD.
    slow = sgd and settings.form == "bounded" and len(data.classes) >= 1000
    epochs = settings.epochs or suited["epochs"]
    return suited | {"paper_epochs": min(1, epochs / 3) if slow and not settings.fine_tune else 0.0}


def _testing(settings: Settings, data: Data) -> dict[str, Any]:
    """Tests, selections and the audit's passes, at most a quarter of the training's work in all."""
    count, held = len(data.train), settings.hold_out
    if held is None:
        # A frozen run's folds cost it no samples, and give it a temperature.
        held = min(0.2 if settings.frozen else 0.0 if data.tests else 0.1, _MOST_HELD / count)
    tested = sum(map(len, data.tests.values())) + held * count + probe_size(count)
    # A look scores all classes, however few a step does.
    sampled = min(1, settings.negatives / len(data.classes)) or 1
    tests = max(1, int(_TESTED * sampled * settings.epochs * count / tested))
    return {
        "hold_out": held,
        "select_after": max(1, settings.epochs // 5),
        "select_interval": min(4, max(2, settings.epochs // 5)),  # in the audit's own passes
        "val_interval": math.ceil(settings.epochs / tests),
        "audit_passes": min(10, math.ceil(sampled * settings.epochs / 4)),
    }


def probe_size(count: int) -> int:
    """How many of `count` training samples stand behind the training accuracy."""
    return min(count, 2000, max(200, count // 20))


def _refuse_mismatch(settings: Settings, data: Data) -> None:
    if settings.frozen and settings.augment != "none":
        raise InputError("a frozen encoder sees each sample once: --augment needs --fine-tune")
    if data.train.texts is None:
        return
    if not settings.pretrained:
        raise InputError("texts need a pretrained encoder: leave out --no-pretrained")
    if settings.augment != "none":
        raise InputError("--augment is for images")
    if settings.fine_tune and (settings.mixup or settings.cutmix or settings.semi):
        raise InputError("with texts, --mixup, --cutmix and --semi need --frozen")
