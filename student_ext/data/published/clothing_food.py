"""Clothing1M (Xiao et al. 2015) and Food-101N (Lee et al. 2018), as they are published."""

from pathlib import Path

import numpy as np

from ..errors import InputError
from ..split import Data, Split, joined, named_files
from ..strings import Strings
from .webvision import listed_folder, read_lines, read_numbered


def clothing1m_lists(root: Path) -> Path | None:
    folders = (root, root / "annotations")
    return next((folder for folder in folders if (folder / "noisy_label_kv.txt").exists()), None)


def load_clothing1m(root: Path) -> Data:
    """The noisy training images, and the clean validation and test images."""
    lists = clothing1m_lists(root) or root
    classes = read_lines(lists / "category_names_eng.txt")
    known = {}
    for kind in ("noisy", "clean"):
        paths, labels = read_numbered(lists / f"{kind}_label_kv.txt")
        if labels.max() >= len(classes):
            raise InputError(f"{lists}: category_names_eng.txt lacks the label {labels.max()}")
        known[kind] = dict(zip(paths, labels.tolist(), strict=True))
    splits, unused = {}, {*known["noisy"], *known["clean"]}
    for name, kind in (("train", "noisy"), ("test", "clean"), ("val", "clean")):
        keys = read_lines(listing := lists / f"{kind}_{name}_key_list.txt")
        if lost := [key for key in keys if key not in known[kind]]:
            raise InputError(f"{listing} lists {lost[0]}, which {kind}_label_kv.txt lacks")
        labels = np.array([known[kind][key] for key in keys], np.int64)
        splits[name] = Split(Strings(keys), labels, root=root)
        unused.difference_update(keys)
    listed_folder(lists, [root / "images"])
    left_out = {"images of the clean training set or of no split": len(unused)}
    return Data(splits.pop("train"), classes, "clothing1m", splits, left_out=left_out)


def load_food101n(root: Path, food101: Path | None) -> Data:
    """All of Food-101N, with the test images of Food-101, which has the same classes."""
    parts = {"train": _food(root, read_lines(root / "meta" / "imagelist.tsv")[1:])}
    beside = root.resolve().parent / "food-101"
    if food101 := food101 or (beside if beside.is_dir() else None):
        parts["test"] = _food(food101, read_lines(food101 / "meta" / "test.txt"))
    return joined(parts)


def _food(root: Path, keys: list[str]) -> Data:
    """From lines of CLASS/NAME, which have .jpg in Food-101N and lack it in Food-101."""
    images = listed_folder(root / "meta", [root / "images"])
    paths = [key.removesuffix(".jpg") + ".jpg" for key in keys]
    return named_files(images, paths, [key.partition("/")[0] for key in keys], "food101n")
