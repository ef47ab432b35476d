"""An .npz archive with x_train and y_train, and optionally x_test, y_test and y_train_clean."""

import zlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from ..errors import InputError
from ..labels.classes import from_array, ordered, placed
from ..pixels import black_and_white, to_bytes
from ..split import Data, Source, Split

_KEYS = ("x_train", "y_train", "y_train_clean", "x_test", "y_test", "x_val", "y_val")


def load_npz(path: Path, unlabelled: str | None) -> Data:
    arrays, unused = _read(path)
    parts = [p for p in ("train", "test", "val") if p == "train" or f"y_{p}" in arrays]
    for key in (f"{axis}_{part}" for part in parts for axis in "xy"):
        if key not in arrays:
            raise InputError(f"{path} has no {key}; it holds {', '.join([*arrays, *unused])}")
    if lone := [key for key in arrays if key[0] == "x" and key[2:] not in parts]:
        raise InputError(f"{path} has {lone[0]}, but no y{lone[0][1:]}")
    y = {k: from_array(v, f"{path}: {k}", unlabelled) for k, v in arrays.items() if k[0] == "y"}
    for key, labels in y.items():
        shape, count = arrays["x" + key[1:].removesuffix("_clean")].shape, len(labels.indices)
        if shape[:1] != (count,) or not count:
            raise InputError(f"{path}: the samples have shape {shape}, but {key} {count} labels")
    classes = ordered(name for labels in y.values() for name in labels.classes)
    position = {name: index for index, name in enumerate(classes)}
    index = {key: placed(labels.indices, labels.classes, position) for key, labels in y.items()}
    splits = {}
    for part in parts:
        x, clean = _samples(arrays, f"x_{part}", path), index.get(f"y_{part}_clean")
        source = Source(path, "npz", columns={"array": f"x_{part}", "label": f"y_{part}"})
        splits[part] = Split(np.arange(len(x)), index[f"y_{part}"], clean, x, sources=(source,))
    left_out = {f"other arrays ({', '.join(unused)})": len(unused)}
    return Data(splits.pop("train"), classes, "npz", splits, left_out=left_out)


def unlabelled_array(path: Path) -> np.ndarray:
    """The samples of an .npy file, or an archive's x_test, or else its x_train."""
    arrays = _read(path)[0] if path.suffix.lower() == ".npz" else {"array": read_npy(path)}
    if not (keys := [key for key in ("array", "x_test", "x_train") if key in arrays]):
        raise InputError(f"{path} has no x_test or x_train")
    return _samples(arrays, keys[0], path)


def read_npy(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        hint = "; save names with .astype(str)" if "objects" in str(error) else ""
        cause = str(error).rstrip(".")
        raise InputError(f"{path} is not a plain .npy array: {cause}{hint}") from None


def _read(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = {key.lower(): archive[key] for key in archive if key.lower() in _KEYS}
            return arrays, [key for key in archive if key.lower() not in _KEYS]
    except (BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"{path} is not an .npz archive of plain arrays: {error}") from None


def checked_vectors(array: np.ndarray, source: str) -> np.ndarray:
    """`array` itself, if it holds features [N, D] that are finite in float32."""
    if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf":
        raise InputError(f"{source}: expected numbers [N, D], got {array.dtype} {array.shape}")
    most = np.finfo(np.float32).max
    if len(bad := np.flatnonzero(~((array.min(1) >= -most) & (array.max(1) <= most)))):
        others = f", as do {len(bad) - 1} more" if len(bad) > 1 else ""
        raise InputError(f"{source}: row {bad[0]} holds NaN or infinity, or over 3e38{others}")
    return array


def _samples(arrays: dict[str, np.ndarray], key: str, path: Path) -> np.ndarray:
    """Float32 vectors, or uint8 images on the training set's scale."""
    array, source = arrays[key], f"{path}: {key}".removesuffix(": array")
    if (train := arrays.get("x_train", array)).shape[1:] != array.shape[1:]:
        raise InputError(f"{path}: x_train has shape {train.shape}, but {key} {array.shape}")
    if array.ndim <= 2 or not array.size:
        return checked_vectors(array, source).astype(np.float32, copy=False)
    checked_vectors(array.reshape(len(array), -1), source)
    if array.ndim == 4 and array.shape[3] not in (1, 3) and array.shape[1] in (1, 3):
        array = array.transpose(0, 2, 3, 1)
    if array.shape[3:] not in ((), (1,), (3,)):
        raise InputError(f"{source}: expected images with 1 or 3 channels, got {array.shape}")
    if array.dtype != np.uint8:
        array = to_bytes(array, *black_and_white(train, (1, 255)))
    return np.ascontiguousarray(array[..., 0] if array.shape[3:] == (1,) else array)
