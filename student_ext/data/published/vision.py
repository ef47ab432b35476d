"""MNIST, Fashion-MNIST and CIFAR, read by torchvision."""

from pathlib import Path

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


def find_root(source: Path, name: str) -> Path | None:
    """The torchvision root with this data set, if `source` is that root or the set's own folder."""
    folder = DATASETS[name][1]
    source = source.absolute()
    for root in [source, source.parent] if source.name == folder else [source]:
        if any((root / folder / mark).exists() for mark in _MARKS):
            return root
    return None


def load_torchvision(source: Path, name: str, download: bool) -> dict[str, Split]:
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
        names = np.array(classes, object)[np.asarray(found.targets)]
        array, read = np.ascontiguousarray(found.data), Source(source, name, classes=classes)
        splits[part] = Split(np.arange(len(array)), names, array=array, sources=(read,))
    return splits
