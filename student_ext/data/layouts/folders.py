"""Images on disk: class folders, and ANIMAL-10N."""

import re
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..files import contents, walk
from ..labels.classes import ordered
from ..names import split_name
from ..split import Data, Split, joined, named_files
from ..strings import Strings

_ANIMAL_NAME = re.compile(r"(\d+)_")


def load_folders(root: Path) -> Data:
    """`root/CLASS/...`, or `root/SPLIT/CLASS/...`."""
    inner = {name: set(_with_images(root / name)) for name in _with_images(root)}
    named = {name: split_name(name, within=True) for name in inner if inner[name]}
    splits = {split: name for name, split in named.items() if split}
    others = [name for name in inner if name not in splits.values()]
    shared = set.intersection(*inner.values()) if len(inner) > 1 else set()
    for name in inner:
        if re.fullmatch(r"\d{5}", name) and any((root / name).glob(f"{name}[0-9]*.json")):
            raise InputError(
                f"{root / name} is a shard of img2dataset, whose labels are in {name}.parquet;"
                " put that file beside it, or add --dataset classes if the folders are classes"
            )
    if not splits and len(shared) < 2:
        return load_classes(root)
    # Beside bus/ and car/, train/ may be a class. A flat test/ is a competition's, without labels.
    alone = len(splits) == 1 and not all(split_name(name, within=True) for name in others)
    if "train" not in splits or alone or len(splits) < sum(map(bool, named.values())):
        raise InputError(
            f"{root}: cannot tell whether {', '.join(list(inner)[:6])} are classes or splits; add"
            " --dataset classes, or give the training folder, with --test-data for the other"
        )
    data = joined({split: load_classes(root / name) for split, name in splits.items()})
    data.left_out["images outside class folders"] += len(contents(root)[1])
    data.left_out.update({f"images in {name}/": len(list(walk(root / name))) for name in others})
    return data


def _with_images(folder: Path) -> list[str]:
    return [name for name in contents(folder)[0] if any(walk(folder / name, (folder.resolve(),)))]


def load_classes(root: Path) -> Data:
    """The images under each subfolder, labelled with its name. One without images is no class."""
    (folders, loose), skipped = contents(root), Counter[str]()
    found = {n: Strings(walk(root / n, (root.resolve(),), skipped)) for n in ordered(folders)}
    paths = Strings(f"{name}/{path}" for name in found for path in found[name])
    classes = [unicodedata.normalize("NFC", name) for name in found if found[name]]
    counts = [len(images) for images in found.values() if images]
    if not classes:
        raise InputError(
            f"{root} has no class folders with images; if a file lists the labels, give that file"
        )
    train = Split(paths, np.repeat(np.arange(len(classes)), counts), root=root)
    left_out = {"images outside class folders": len(loose), **skipped}
    return Data(train, classes, "folder", left_out=left_out)


def is_animal10n(root: Path) -> bool:
    images = contents(root / "training")[1] if (root / "training").is_dir() else []
    return 2 * sum(bool(_ANIMAL_NAME.match(name)) for name in images) > len(images)


def load_animal10n(root: Path) -> Data:
    """Flat `training` and `testing` folders of files named LABEL_anything."""
    tests = {"test": _animals(root / "testing")} if (root / "testing").is_dir() else {}
    return joined({"train": _animals(root / "training"), **tests})


def _animals(folder: Path) -> Data:
    names = contents(folder)[1]
    if unnamed := [name for name in names if not _ANIMAL_NAME.match(name)]:
        raise InputError(f"{folder / unnamed[0]}: the name must start with a label, as in 3_a.jpg")
    return named_files(folder, names, [name.partition("_")[0] for name in names], "animal10n")
