"""Images on disk: class folders, ANIMAL-10N, and folders without labels."""

from __future__ import annotations

import re
import unicodedata
from pathlib import Path

import numpy as np

from .errors import InputError
from .files import contents, walk
from .labels import Labels, from_array
from .split import Data, Split
from .strings import Strings

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_ANIMAL_NAME = re.compile(r"(\d+)_")


def load_folders(root: Path) -> Data:
    """`root/CLASS/...`, or `root/train/CLASS/...` beside `test` or `val`."""
    folders = {name.lower(): root / name for name in contents(root)[0]}
    train = next((folders[name] for name in TRAIN_NAMES if name in folders), None)
    tests = [folders[name] for name in TEST_NAMES if name in folders]
    # Among vehicles, "train" is a class.
    if train is None or not (tests or contents(train)[0] or len(folders) == 1):
        train, tests = root, []
    paths, labels = scan_classes(train)
    splits: dict[str, Split] = {}
    for folder in tests:
        if contents(folder)[0]:  # a competition's test images lie in one folder, without labels
            name = folder.name.lower() if splits else "test"
            splits[name] = folder_split(folder, labels.classes)
    return Data(Split(paths, labels.indices, root=train), labels.classes, "folder", splits)


def folder_split(root: Path, classes: list[str]) -> Split:
    paths, labels = scan_classes(root)
    return Split(paths, labels.within(classes, root), root=root)


def scan_classes(root: Path) -> tuple[Strings, Labels]:
    """The images under each subfolder, labelled with its name. One without images is no class."""
    paths, classes, counts = Strings(), [], []
    folders = contents(root)[0]
    if all(name.isdecimal() for name in folders):
        folders.sort(key=int)
    for name in folders:
        before = len(paths)
        for path in walk(root / name, (root.resolve(),)):
            paths.append(f"{name}/{path}")
        if len(paths) > before:
            classes.append(unicodedata.normalize("NFC", name))
            counts.append(len(paths) - before)
    if not classes:
        raise InputError(
            f"{root} has no class folders with images; if a file lists the labels, give that file"
        )
    return paths, Labels(np.repeat(np.arange(len(classes)), counts), classes)


def is_animal10n(root: Path) -> bool:
    if not (root / "training").is_dir():
        return False
    images = contents(root / "training")[1]
    return 2 * sum(bool(_ANIMAL_NAME.match(name)) for name in images) > len(images)


def load_animal10n(root: Path) -> Data:
    """Flat `training` and `testing` folders of files named LABEL_anything."""
    paths, labels = _scan_animals(root / "training")
    train = Split(paths, labels.indices, root=root / "training")
    tests = {}
    if (folder := root / "testing").is_dir():
        paths, test_labels = _scan_animals(folder)
        tests["test"] = Split(paths, test_labels.within(labels.classes, folder), root=folder)
    return Data(train, labels.classes, "animal10n", tests)


def _scan_animals(folder: Path) -> tuple[Strings, Labels]:
    names = contents(folder)[1]
    if not names:
        raise InputError(f"{folder} holds no images")
    for name in names:
        if not _ANIMAL_NAME.match(name):
            raise InputError(f"{folder / name}: the name must start with a label, as in 3_img.jpg")
    return Strings(names), from_array([name.partition("_")[0] for name in names], str(folder))


def find_images(source: str | Path) -> Split:
    """One image file, or all the images under a folder, with every label -1."""
    source = Path(source)
    if source.is_file():
        return Split(Strings([source.name]), np.full(1, -1), root=source.parent)
    paths = Strings(walk(source))
    if not paths:
        raise InputError(f"{source} holds no images")
    return Split(paths, np.full(len(paths), -1), root=source)
