"""From a path to a data set, whatever its layout."""

from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from .errors import InputError
from .files import contents, walk
from .formats import TABLES
from .labels.assembly import assembled
from .labels.classes import gaps
from .layouts import folders, npz, rows, tables
from .options import COLUMN_OPTIONS, NO_OPTIONS, Options
from .published import vision, web
from .split import Data, Split, choices, strings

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
    # Other labels are a file for CIFAR, and a column anywhere else. The test data keeps its own.
    cifar = kind.startswith("cifar")
    own = {**columns, "label_column": labels} if labels and not cifar else columns
    for key, name in own.items():
        if name and key.endswith("_column") and kind not in ("list", "shards"):
            raise InputError(f"column {name!r}: only tables and shards have columns, not {kind}")

    readers: dict[str, Callable[[], dict[str, Split]]] = {
        "folder": lambda: folders.load_folders(source),
        "classes": lambda: {"train": folders.load_classes(source)},
        "list": lambda: rows.load_rows(source, own),
        "shards": lambda: rows.load_rows(source, own),
        "npz": lambda: npz.load_npz(source, columns.get("unlabelled")),
        "animal10n": lambda: web.load_animal10n(source),
        "clothing1m": lambda: web.load_clothing1m(source),
        "food101n": lambda: web.load_food101n(source, test),
        "webvision": lambda: web.load_webvision(source, False, test),
        "webvision-mini": lambda: web.load_webvision(source, True, test),
        **dict.fromkeys(vision.DATASETS, lambda: vision.load_set(source, kind, download, labels)),
    }
    splits = readers[kind]()
    train = splits["train"]
    if test and not kind.startswith(("webvision", "food101n")):  # these have read it themselves
        replaced = len(splits.get("test", ()))
        train.sources[0].left_out["test rows that --test-data replaces"] = replaced
        splits["test"] = _test_split(train, test, columns)
    kind = {"classes": "folder", "list": "list" if train.has_images else "text"}.get(kind, kind)
    return assembled(splits, kind, source, columns.get("unlabelled"), classes or ())


def load_samples(
    source: str | Path,
    say: Callable[[str], object] | None = None,
    usual: Options = NO_OPTIONS,
    **columns: str | None,
) -> Split:
    """The samples to predict on, with every label -1: an image, a folder, an array, or a table.

    `say` is told what was read. The `usual` columns are taken where a table has them.
    """
    source = Path(source)
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    name = source.name.lower().removesuffix(".gz")
    if name.endswith((".npy", ".npz")):
        array = npz.unlabelled_array(source)
        split = Split(np.arange(len(array)), np.full(len(array), -1), array=array)
    elif tables.is_shards(source) or (source.is_file() and name.endswith(TABLES)):
        options = columns | {"split_column": "none"}
        split = rows.samples(tables.read_table(source, options, labelled=False, usual=usual))
    elif source.is_file():
        return Split(strings([source.name]), np.full(1, -1), root=source.parent)
    elif len(paths := strings(walk(source))):
        split = Split(paths, np.full(len(paths), -1), root=source)
    else:
        raise InputError(f"{source} holds no images")
    if say:
        say(", ".join([f"Read {source}: {len(split):,} samples", *chain(*choices(split).values())]))
    return split


def _layout(source: Path) -> str:
    if source.is_file() and not tables.is_shards(source):
        return "npz" if source.suffix.lower() == ".npz" else "list"
    marks = {
        "webvision": any(source.glob("info/train_filelist*.txt")),
        "animal10n": web.is_animal10n(source),
        "clothing1m": (web.clothing1m_lists(source) / "noisy_label_kv.txt").exists(),
        "food101n": (source / "meta" / "imagelist.tsv").exists(),
    }
    found = [name for name, mark in marks.items() if mark]
    found = found or [name for name in vision.DATASETS if vision.find_root(source, name)]
    if len(found) > 1:
        raise InputError(f"{source} holds {' and '.join(found)}: choose one with --dataset")
    return found[0] if found else "shards" if tables.is_shards(source) else "folder"


def _test_split(train: Split, source: Path, columns: Options) -> Split:
    if train.array is not None or source.suffix.lower() == ".npz":
        raise InputError(f"test {source}: arrays take their test set from their own files")
    if source.is_file() or tables.is_shards(source):
        test = rows.load_rows(source, {**columns, "split_column": "none"})["train"]
    else:
        test = folders.load_classes(source)
    if test.has_images != train.has_images:
        raise InputError(f"test {source}: its samples are of another kind than the training data's")
    return test
