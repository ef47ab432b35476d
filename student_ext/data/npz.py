"""An .npz archive with x_train and y_train, and optionally x_test, y_test and y_train_clean."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from .split import Data, Split


def load_npz(path: Path) -> Data:
    with np.load(path) as archive:
        arrays = dict(archive)

    def split(name: str) -> Split:
        x = arrays[f"x_{name}"]
        clean = arrays.get(f"y_{name}_clean")
        return Split(
            np.arange(len(x)),
            arrays[f"y_{name}"].astype(np.int64),
            None if clean is None else clean.astype(np.int64),
            x.astype(np.float32) if x.ndim == 2 else x,
        )

    train = split("train")
    tests = {"test": split("test")} if "x_test" in arrays else {}
    count = 1 + max(int(part.labels.max()) for part in (train, *tests.values()))
    return Data(train, [str(label) for label in range(count)], "npz", tests)
