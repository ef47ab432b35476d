"""CIFAR-N's label files (Wei et al. 2022). Both kinds are pickles, read with an allow-list."""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..split import Split

_CLEAN = "clean_label"
_RECONSTRUCT = np.empty(0).__reduce__()[0]
# All that a dict of arrays needs. The published files were written by NumPy 1.
_ALLOWED: dict[str, Any] = {
    "numpy.core.multiarray._reconstruct": _RECONSTRUCT,
    "numpy._core.multiarray._reconstruct": _RECONSTRUCT,
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
        return _ALLOWED[f"{module}.{name}"]


def with_labels(train: Split, spec: str) -> Split:
    """CIFAR's training images, with the labels that FILE or FILE:SET names."""
    name, _, key = (
        (spec, "", "") if Path(spec).exists() or ":" not in spec else spec.rpartition(":")
    )
    sets = _read(Path(name))
    noisy = [entry for entry in sets if entry != _CLEAN and "coarse" not in entry]
    key = key or (noisy[0] if len(noisy) == 1 else "")
    if key not in (*noisy, _CLEAN):
        raise InputError(f"{spec}: name a label set as {name}:SET, one of {', '.join(noisy)}")
    classes = np.array(train.sources[0].classes, object)
    clean, labels = np.asarray(sets[_CLEAN]), np.asarray(sets[key])
    if not np.array_equal(clean, (train.labels[:, None] == classes).argmax(1)):
        raise InputError(
            f"{name} does not match these images: it is for another data set, or in TensorFlow's"
            " order, as the _ordered.npy files are"
        )
    if labels.shape != clean.shape or not np.isin(labels, range(len(classes))).all():
        raise InputError(f"{name}: {key} does not hold one class number for each image")
    return replace(train, labels=classes[labels.astype(np.int64)], clean_labels=train.labels)


def _read(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        try:
            if path.suffix.lower() == ".npy":
                np.lib.format.read_magic(file)
                np.lib.format.read_array_header_1_0(file)
                sets = _ArrayUnpickler(file).load().item()
            else:
                import torch

                dtypes = [type(np.dtype(code)) for code in np.typecodes["AllInteger"]]
                named = [(value, name) for name, value in _ALLOWED.items()]
                with torch.serialization.safe_globals([*named, *dtypes]):
                    sets = torch.load(file, weights_only=True)
        except Exception as error:  # a broken pickle can raise anything
            raise InputError(f"{path} is not a CIFAR-N label file of plain arrays") from error
    if not isinstance(sets, dict) or _CLEAN not in sets:
        raise InputError(f"{path} is not a CIFAR-N label file: it has no {_CLEAN}")
    return sets
