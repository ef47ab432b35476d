"""An .npz archive with x_train and y_train, and optionally x_test, y_test and y_train_clean."""

import zlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from ..errors import InputError
from ..labels.classes import from_array
from ..pixels import black_and_white, to_bytes
from ..split import Source, Split

_KEYS = ("x_train", "y_train", "y_train_clean", "x_test", "y_test", "x_val", "y_val")


def load_npz(path: Path, unlabelled: str | None) -> dict[str, Split]:
    (arrays, unused), splits = _read(path), {}
    for part in ["train", *(p for p in ("test", "val") if {f"x_{p}", f"y_{p}"} & {*arrays})]:
        x, y = f"x_{part}", f"y_{part}"
        if lacking := {x, y} - {*arrays}:
            held = ", ".join([*arrays, *unused])
            raise InputError(f"{path} has no {min(lacking)}; it holds {held}")
        array, labels = _samples(arrays, x, path), {}
        for key in filter(arrays.__contains__, (y, f"{y}_clean")):
            labels[key] = from_array(arrays[key], f"{path}: {key}", unlabelled)
            if len(array) != (count := len(labels[key])):
                raise InputError(f"{path}: {x} has {len(array)} samples, but {key} {count} labels")
        sources = (Source(path, "npz", columns={"array": x, "label": y}),)
        clean = labels.get(f"{y}_clean")
        splits[part] = Split(np.arange(len(array)), labels[y], clean, array, sources=sources)
    splits["train"].sources[0].left_out[f"other arrays ({', '.join(unused)})"] = len(unused)
    return splits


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
