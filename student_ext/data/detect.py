"""From a path to a data set, whatever its layout."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from .errors import InputError
from .files import contents, walk
from .formats import TABLES
from .labels.checks import checked
from .labels.classes import gaps
from .layouts import folders, npz, rows, tables
from .options import COLUMN_OPTIONS, NO_OPTIONS, Options
from .published import cifar_n, clothing_food, vision, webvision
from .split import Data, Split, choices, joined
from .strings import Strings

DATASETS = (
    *("folder", "classes", "shards", "webvision", "webvision-mini", "animal10n"),
    *("clothing1m", "food101n", *vision.DATASETS),
)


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
    """The data at `source`: a folder, a table of paths or texts, an .npz archive, or shards.

    dataset: a folder's layout, one of DATASETS; detected if None.
    test: samples to test on; for WebVision ImageNet's validation set, for Food-101N Food-101.
    labels: other training labels: a table's column, or for CIFAR a CIFAR-N file as FILE:SET.
    download: let torchvision fetch `dataset` into `source`.
    classes: those of a stored run, which the labels must match.
    columns: any of COLUMN_OPTIONS.
    """
    source, test = Path(source), Path(test) if test else None
    if unknown := columns.keys() - COLUMN_OPTIONS:
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    if dataset is not None and dataset not in DATASETS:
        raise InputError(f"unknown dataset {dataset!r}: expected one of {', '.join(DATASETS)}")
    if download and dataset not in vision.DATASETS:
        raise InputError(f"to download, name the dataset: one of {', '.join(vision.DATASETS)}")
    for path in (None if download else source, test):
        if path is not None and not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
    kind = _layout(source) if source.is_file() else dataset or _layout(source)
    # A stored run has settled what is ambiguous.
    if classes and kind == "folder" and set(classes) <= set(contents(source)[0]):
        kind = "classes"
    if classes and gaps(classes):
        columns["unlabelled"] = columns.get("unlabelled") or "\0"  # no label is this
    noisy = {"label_column": labels} if labels and not kind.startswith("cifar") else {}
    for key, name in (columns | noisy).items():
        if name and key.endswith("_column") and kind not in ("list", "shards"):
            raise InputError(f"column {name!r}: only tables and shards have columns, not {kind}")

    readers: dict[str, Callable[[], Data]] = {
        "folder": lambda: folders.load_folders(source),
        "classes": lambda: folders.load_classes(source),
        "list": lambda: rows.load_rows(source, columns | noisy),
        "shards": lambda: rows.load_rows(source, columns | noisy),
        "npz": lambda: npz.load_npz(source, columns.get("unlabelled")),
        "animal10n": lambda: folders.load_animal10n(source),
        "clothing1m": lambda: clothing_food.load_clothing1m(source),
        "food101n": lambda: clothing_food.load_food101n(source, test),
        "webvision": lambda: webvision.load_webvision(source, False, test),
        "webvision-mini": lambda: webvision.load_webvision(source, True, test),
    }
    data = readers[kind]() if kind in readers else vision.load_torchvision(source, kind, download)
    if labels and not noisy:
        data = cifar_n.with_labels(data, labels)
    if test and not kind.startswith(("webvision", "food101n")):  # these have read it themselves
        data = _with_test(data, test, columns)
    return checked(replace(data, source=source), columns.get("unlabelled"), classes or ())


def load_samples(
    source: str | Path,
    say: Callable[[str], object] | None = None,
    usual: Options = NO_OPTIONS,
    **columns: str | None,
) -> Split:
    """The samples to predict on, with every label -1: an image, a folder, an array, or a table.

    `say` is told what was read. The `usual` columns are taken where a table has them.
    """
    source, parts = Path(source), []
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    name = source.name.lower().removesuffix(".gz")
    if name.endswith((".npy", ".npz")):
        array = npz.unlabelled_array(source)
        split = Split(np.arange(len(array)), np.full(len(array), -1), array=array)
    elif tables.is_shards(source) or (source.is_file() and name.endswith(TABLES)):
        options = columns | {"split_column": "none"}
        table = tables.read_table(source, options, labelled=False, usual=usual)
        split = rows.samples(table)
        parts = [*choices(split), *(f"{role} = {name!r}" for role, name in table.columns.items())]
    elif source.is_file():
        return Split(Strings([source.name]), np.full(1, -1), root=source.parent)
    elif paths := Strings(walk(source)):
        split = Split(paths, np.full(len(paths), -1), root=source)
    else:
        raise InputError(f"{source} holds no images")
    if say:
        say(", ".join([f"Read {source}: {len(split):,} samples", *parts]))
    return split


def _layout(source: Path) -> str:
    if source.is_file() and not tables.is_shards(source):
        return "npz" if source.suffix.lower() == ".npz" else "list"
    marks = {
        "webvision": any(source.glob("info/train_filelist*.txt")),
        "animal10n": folders.is_animal10n(source),
        "clothing1m": clothing_food.clothing1m_lists(source),
        "food101n": (source / "meta" / "imagelist.tsv").exists(),
    }
    found = [name for name, mark in marks.items() if mark]
    found = found or [name for name in vision.DATASETS if vision.find_root(source, name)]
    if len(found) > 1:
        raise InputError(f"{source} holds {' and '.join(found)}: choose one with --dataset")
    return found[0] if found else "shards" if tables.is_shards(source) else "folder"


def _with_test(data: Data, source: Path, columns: Options) -> Data:
    if data.train.array is not None or source.suffix.lower() == ".npz":
        raise InputError(f"test {source}: arrays take their test set from their own files")
    if source.is_file() or tables.is_shards(source):
        other = rows.load_rows(source, {**columns, "split_column": "none"})
    else:
        other = folders.load_classes(source)
    if other.train.has_images != data.train.has_images:
        raise InputError(f"test {source}: its samples are of another kind than the training data's")
    return joined({"train": data, "test": other})
