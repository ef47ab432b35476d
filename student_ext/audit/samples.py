"""An audit judges the training samples, with or without a label, and `clean` changes them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from student_ext.data import Data, Split


def pooled(data: Data) -> Split:
    """Return the training rows with and without a label, in the source's order."""
    if not data.unlabelled:
        return data.train
    both: dict[str, Any] = {}
    for name, values in vars(data.train).items():
        if isinstance(values, np.ndarray):
            both[name] = np.concatenate([values, getattr(data.unlabelled, name)])
    return replace(data.train, **both).subset(np.argsort(both["rows"]))
