"""From a path to a data set, whatever its layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from . import cifar_n, folders, lists, npz, vision, webvision
from .errors import InputError
from .split import Data

DATASETS = ("folder", "webvision", "webvision-mini", "animal10n", *vision.DATASETS)


def load(
    source: str | Path,
    *,
    dataset: str | None = None,
    test: str | Path | None = None,
    labels: str | None = None,
    download: bool = False,
    classes: Sequence[str] | None = None,
    **columns: str | None,
) -> Data:
    """The data at `source`: an .npz archive, a list of images, or a folder.

    dataset: a folder's layout, one of DATASETS; detected if None.
    test: class folders or a list to test on; for WebVision, ImageNet's validation set.
    labels: other training labels: a column of a list, or for CIFAR a CIFAR-N file as FILE:SET.
    download: let torchvision fetch `dataset` into `source`.
    """
    source, labels = Path(source), labels or columns.get("label_column")
    if dataset is not None and dataset not in DATASETS:
        raise InputError(f"unknown dataset {dataset!r}: expected one of {', '.join(DATASETS)}")
    if download and dataset not in vision.DATASETS:
        raise InputError(f"to download, name the dataset: one of {', '.join(vision.DATASETS)}")
    for path in (None if download else source, test):
        if path is not None and not Path(path).exists():
            raise FileNotFoundError(f"{path} does not exist")
    if source.is_file():
        kind = "npz" if source.suffix.lower() == ".npz" else "list"
    else:
        kind = dataset or _layout(source)
    if labels and kind not in ("list", "cifar10", "cifar100"):
        raise InputError(f"labels {labels!r}: only lists and CIFAR have other labels, not {kind}")

    if kind.startswith("webvision"):
        data = webvision.load_webvision(source, kind != "webvision", Path(test) if test else None)
    else:
        data = _load(source, kind, labels, download)
        if test is not None:
            data = _with_test(data, Path(test))
    if not len(data.train):
        raise InputError(f"{source} holds no training samples")
    if len(data.classes) < 2:
        raise InputError(f"{source} has one class, {data.classes[0]!r}; training needs two or more")
    return replace(data, source=source)


def _layout(root: Path) -> str:
    if webvision.is_webvision(root):
        return "webvision"
    if folders.is_animal10n(root):
        return "animal10n"
    if len(found := vision.present(root)) > 1:
        raise InputError(f"{root} holds {' and '.join(found)}: choose one with --dataset")
    return found[0] if found else "folder"


def _load(source: Path, kind: str, labels: str | None, download: bool) -> Data:
    if kind == "npz":
        return npz.load_npz(source)
    if kind == "list":
        return lists.load_list(source, labels)
    if kind == "folder":
        return folders.load_folders(source)
    if kind == "animal10n":
        return folders.load_animal10n(source)
    data = vision.load_torchvision(source, kind, download)
    return cifar_n.with_labels(data, labels) if labels else data


def _with_test(data: Data, source: Path) -> Data:
    if data.train.array is not None:
        raise InputError(f"test {source}: {data.kind} data takes its test set from its own files")
    read = folders.folder_split if source.is_dir() else lists.list_split
    return replace(data, tests={**data.tests, "test": read(source, data.classes)})
