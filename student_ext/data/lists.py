"""A CSV or text file that lists images and their labels."""

from __future__ import annotations

import os
from itertools import islice
from pathlib import Path

import numpy as np

from .errors import InputError
from .folders import TEST_NAMES, TRAIN_NAMES
from .split import Data, Split
from .strings import Strings
from .tables import Table, read_table

_PROBES = 100  # paths tried in the search for the images' folder


def load_list(path: Path, column: str | None = None) -> Data:
    table = read_table(path, paths=True, column=column)
    whole = listed_split(path, table, table.labels.indices)
    if table.splits is None:
        return Data(whole, table.labels.classes, "list")
    names = np.array(table.splits.tolist())
    if (unknown := ~np.isin(names, TRAIN_NAMES + TEST_NAMES)).any():
        row = unknown.argmax()
        raise InputError(
            f"{path}, line {table.lines[row]}: the split {table.splits[row]!r} is none of"
            " train, val and test"
        )
    tests: dict[str, Split] = {}
    for name in TEST_NAMES:
        if (rows := names == name).any():
            tests[name if tests else "test"] = whole.subset(rows)
    return Data(whole.subset(np.isin(names, TRAIN_NAMES)), table.labels.classes, "list", tests)


def list_split(path: Path, classes: list[str]) -> Split:
    table = read_table(path, paths=True)
    return listed_split(path, table, table.labels.within(classes, path))


def listed_split(path: Path, table: Table, labels: np.ndarray) -> Split:
    assert table.keys is not None
    paths, root = locate(table.keys, path)
    if root is None:
        first = path.absolute().parent / paths[0]
        raise InputError(f"{path}: no image was found; line {table.lines[0]} points to {first}")
    return Split(paths, labels, root=root, rows=np.arange(len(labels)))


def locate(keys: Strings, listing: Path, root: Path | None = None) -> tuple[Strings, Path | None]:
    """The keys as paths, and the folder that holds most of them: `root`, or one near the list."""
    paths = Strings(key.replace("\\", "/") for key in keys)
    folder = listing.absolute().parent
    nearby = [folder, folder / listing.stem, folder / "images", folder.parent, Path.cwd()]
    roots = [root] if root else nearby
    found = [sum(os.path.isfile(r / path) for path in islice(paths, _PROBES)) for r in roots]
    return paths, roots[found.index(max(found))] if any(found) else None
