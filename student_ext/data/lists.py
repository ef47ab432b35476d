"""A CSV or text file that lists images and their labels."""

from __future__ import annotations

from itertools import islice
from pathlib import Path

import numpy as np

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
        raise ValueError(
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
    paths = Strings(key.replace("\\", "/") for key in table.keys)
    probes = list(islice(paths, _PROBES))
    folder = path.absolute().parent
    roots = (folder, folder / path.stem, folder / "images", folder.parent, Path.cwd())
    found = [sum((root / probe).is_file() for probe in probes) for root in roots]
    if not any(found):
        raise ValueError(
            f"{path}: no image was found; line {table.lines[0]} points to {folder / probes[0]}"
        )
    return Split(paths, labels, root=roots[found.index(max(found))])
