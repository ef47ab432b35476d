"""An .npz archive with x_train and y_train, and optionally x_test, y_test and y_train_clean."""

from __future__ import annotations

import zlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from .errors import InputError
from .labels import from_array, whole_number
from .split import Data, Split

_KEYS = ("x_train", "y_train", "y_train_clean", "x_test", "y_test")


def load_npz(path: Path) -> Data:
    arrays = _read(path)
    labels = {key: from_array(y, f"{path}: {key}") for key, y in arrays.items() if key[0] == "y"}
    for key, entry in labels.items():
        samples = arrays[x_key := "x" + key[1:].removesuffix("_clean")]
        if samples.ndim == 0 or len(samples) != len(entry) or not len(entry):
            raise InputError(
                f"{path}: {x_key} has shape {samples.shape}, {key} {len(entry)} labels"
            )
    classes = sorted({name for entry in labels.values() for name in entry.classes})
    if all(whole_number(name) is not None for name in classes):
        classes.sort(key=int)
    y = {key: entry.within(classes, path) for key, entry in labels.items()}

    x = _samples({key: array for key, array in arrays.items() if key[0] == "x"}, path)
    train = Split(np.arange(len(x["x_train"])), y["y_train"], y.get("y_train_clean"), x["x_train"])
    tests = {}
    if "x_test" in x:
        tests["test"] = Split(np.arange(len(x["x_test"])), y["y_test"], array=x["x_test"])
    return Data(train, classes, "npz", tests)


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            held = archive.files
            arrays = {key.lower(): archive[key] for key in held if key.lower() in _KEYS}
    except (BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"{path} is not an .npz archive of plain arrays: {error}") from None
    for part in ["train", "test"] if {"x_test", "y_test"} & set(arrays) else ["train"]:
        for key in (f"x_{part}", f"y_{part}"):
            if key not in arrays:
                raise InputError(f"{path} has no {key}; it holds {', '.join(held) or 'nothing'}")
    return arrays


def checked_vectors(array: np.ndarray, source: str) -> np.ndarray:
    """`array` itself, if it holds finite features [N, D]."""
    if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf":
        raise InputError(f"{source}: expected numbers [N, D], got {array.dtype} {array.shape}")
    return _finite(array, source)


def _finite(array: np.ndarray, source: str) -> np.ndarray:
    rows = array.reshape(len(array), -1)
    bad = np.flatnonzero(~(np.isfinite(rows.min(1)) & np.isfinite(rows.max(1))))
    if len(bad):
        others = f", as do {len(bad) - 1} more" if len(bad) > 1 else ""
        raise InputError(f"{source}: row {bad[0]} holds NaN or infinity{others}")
    return array


def _samples(arrays: dict[str, np.ndarray], path: Path) -> dict[str, np.ndarray]:
    """Float32 vectors or uint8 images, with the test set on the training set's scale."""
    train = arrays["x_train"]
    if (test := arrays.get("x_test", train)).shape[1:] != train.shape[1:]:
        raise InputError(f"{path}: x_train has shape {train.shape}, but x_test {test.shape}")
    if train.ndim <= 2:
        return {
            key: checked_vectors(array, f"{path}: {key}").astype(np.float32, copy=False)
            for key, array in arrays.items()
        }
    images = {key: _channels_last(array, f"{path}: {key}") for key, array in arrays.items()}
    low, high = float(train.min()), float(train.max())
    if low >= 0 and high <= 255:
        low, high = 0.0, 1.0 if high <= 1 else 255.0
    for key, array in images.items():
        if array.dtype != np.uint8:
            scaled = (array.astype(np.float32) - low) * (255 / ((high - low) or 1))
            array = scaled.round().clip(0, 255).astype(np.uint8)
        images[key] = np.ascontiguousarray(array)
    return images


def _channels_last(array: np.ndarray, source: str) -> np.ndarray:
    if array.ndim == 4 and array.shape[3] not in (1, 3) and array.shape[1] in (1, 3):
        array = array.transpose(0, 2, 3, 1)
    if array.shape[3:] not in ((), (1,), (3,)) or array.dtype.kind not in "biuf":
        raise InputError(
            f"{source}: expected images with 1 or 3 channels, got {array.dtype} {array.shape}"
        )
    if array.dtype.kind == "f":
        _finite(array, source)
    return array[..., 0] if array.shape[3:] == (1,) else array
