"""torchvision reads MNIST, Fashion-MNIST and CIFAR, which may take the labels of CIFAR-N."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..split import Source, Split

# Name -> (torchvision's class, the folder that it makes under its root).
DATASETS = {
    "mnist": ("MNIST", "MNIST"),
    "fashion-mnist": ("FashionMNIST", "FashionMNIST"),
    "cifar10": ("CIFAR10", "cifar-10-batches-py"),
    "cifar100": ("CIFAR100", "cifar-100-python"),
}
_MARKS = ("raw", "batches.meta", "meta")  # one of these is inside that folder
_CLEAN = "clean_label"
_RECONSTRUCT = np.empty(0).__reduce__()[0]
# All that a dict of arrays needs. CIFAR-N's files were written by NumPy 1.
_ALLOWED: dict[str, Any] = {
    "numpy.core.multiarray._reconstruct": _RECONSTRUCT,
    "numpy._core.multiarray._reconstruct": _RECONSTRUCT,
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
}


def find_root(source: Path, name: str) -> Path | None:
    """The torchvision root with this data set, if `source` is that root or the set's own folder."""
    folder = DATASETS[name][1]
    source = source.absolute()
    for root in [source, source.parent] if source.name == folder else [source]:
        if any((root / folder / mark).exists() for mark in _MARKS):
            return root
    return None


def load_set(source: Path, name: str, download: bool, human: str | None) -> dict[str, Split]:
    """Return both splits. `human` names CIFAR-N labels for training, as FILE or FILE:SET."""
    from torchvision import datasets

    root = find_root(source, name)
    if root is None and not download:
        raise InputError(
            f"{source} has no {DATASETS[name][1]} folder; --dataset-download fetches it"
        )
    # CIFAR's files are pickles. torchvision opens them only if they have the published checksums.
    reader, splits = getattr(datasets, DATASETS[name][0]), {}
    for part in ("train", "test"):
        try:
            found = reader(root or source, train=part == "train", download=download)
        except RuntimeError as error:
            cause = error if download else "files are missing, or are not the published ones"
            raise InputError(f"cannot read {name} in {source}: {cause}") from error
        classes = list("0123456789" if name == "mnist" else found.classes)
        names, targets, clean = np.array(classes, object), np.asarray(found.targets), None
        if human and part == "train":
            clean, targets = names[targets], _human_labels(human, targets, len(classes))
        array, read = np.ascontiguousarray(found.data), Source(source, name, classes=classes)
        splits[part] = Split(np.arange(len(array)), names[targets], clean, array, sources=(read,))
    return splits


def _human_labels(spec: str, clean: np.ndarray, classes: int) -> np.ndarray:
    """Return the class numbers that people gave to CIFAR's training images (Wei et al. 2022)."""
    name, key = (spec, "") if Path(spec).exists() or ":" not in spec else spec.rsplit(":", 1)
    sets = _label_sets(Path(name))
    noisy = [entry for entry in sets if entry != _CLEAN and "coarse" not in entry]
    key = key or (noisy[0] if len(noisy) == 1 else "")
    if key not in (*noisy, _CLEAN):
        raise InputError(f"{spec}: name a label set as {name}:SET, one of {', '.join(noisy)}")
    if not np.array_equal(sets[_CLEAN], clean):
        raise InputError(
            f"{name} does not match these images: it is for another data set, or in TensorFlow's"
            " order, as the _ordered.npy files are"
        )
    labels = np.asarray(sets[key])
    if labels.shape != clean.shape or not np.isin(labels, range(classes)).all():
        raise InputError(f"{name}: {key} does not hold one class number for each image")
    return labels.astype(np.int64)


def _label_sets(path: Path) -> dict[str, Any]:
    """Both kinds of CIFAR-N file are pickles, which are read with an allow-list."""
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


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
        return _ALLOWED[f"{module}.{name}"]
