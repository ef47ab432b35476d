"""A linear head against the Student head, on scikit-learn's digits with wrong labels."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from student_ext.data import Data, Split

from .run import train
from .settings import Runtime

_SETTINGS = {"noise": "symmetric:0.4", "model": "cnn3"}


def digits() -> Data:
    x, y = load_digits(return_X_y=True)
    images = (x * 255 / 16).round().astype(np.uint8).reshape(-1, 8, 8)
    everything = Split(np.arange(len(y)), y.astype(np.int64), array=images)
    rows, held_out = train_test_split(np.arange(len(y)), stratify=y, random_state=0)
    classes = [str(digit) for digit in range(10)]
    return Data(everything.subset(rows), classes, "digits", {"test": everything.subset(held_out)})


def compare(output: Path, epochs: int, keep: bool) -> dict[str, dict[str, Any]]:
    """Each head's metrics."""
    data = digits()
    shared = _SETTINGS | {"epochs": epochs, "val_interval": max(1, epochs // 5)}
    return {
        head: train(shared | {"head": head}, output / head, Runtime(plots=keep), data)
        for head in ("linear", "student")
    }
