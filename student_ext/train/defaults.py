"""The settings that come from the data."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from student_ext.data import Data
from student_ext.options import Options

from .inputs import look_at
from .models import default_size
from .settings import Settings

_TESTED = 0.15  # samples tested for each one trained on; a test takes a third of the work


def resolve(settings: Settings, data: Data) -> Settings:
    """`settings` with a value that suits the data for every None."""
    for rule in (_inputs, _head, _optimiser, _schedule):
        suited = rule(settings, data).items()
        settings = replace(settings, **{k: v for k, v in suited if getattr(settings, k) is None})
    return settings


def _inputs(settings: Settings, data: Data) -> dict[str, Any]:
    if not data.train.has_images:
        return {"model": "mlp", "img_size": 0, "augment": "none"}
    grey, side = look_at(data.train)
    own = (settings.img_size or side) <= 64 and not settings.pretrained
    model = settings.model or (("cnn2" if grey else "cnn6") if own else "resnet18")
    return {
        "model": model,
        "img_size": side if own else default_size(model),
        "augment": "crop" if grey and side <= 64 else "crop-flip",
    }


def _head(settings: Settings, data: Data) -> dict[str, Any]:
    return {"form": Options().form, "margin": 0.3 if len(data.classes) <= 10 else 0.1}


def _optimiser(settings: Settings, data: Data) -> dict[str, Any]:
    sgd = settings.opt == "sgd"
    # With many classes, the bounded form's gradient is too weak at first for SGD.
    slow = sgd and settings.form == "bounded" and len(data.classes) >= 1000
    return {
        "lr": (0.1 if sgd else 1e-3) / (10 if settings.pretrained else 1),
        "paper_epochs": min(1.0, settings.epochs / 3) if slow else 0.0,
    }


def _schedule(settings: Settings, data: Data) -> dict[str, Any]:
    """Tests, selections and the audit's passes, at most a quarter of the training's work in all."""
    tested = sum(map(len, data.tests.values())) + probe_size(len(data.train))
    return {
        "select_after": max(1, settings.epochs // 5),
        "val_interval": math.ceil(tested / (_TESTED * len(data.train))),
        "audit_passes": min(10, math.ceil(settings.epochs / 4)),
    }


def probe_size(count: int) -> int:
    """How many of `count` training samples stand behind the training accuracy."""
    return min(count, 2000, max(200, count // 20))
