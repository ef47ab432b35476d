"""A table whose rows are samples: paths of images, or texts."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..files import is_image_name
from ..names import flagged_split, split_name
from ..split import Data, Split
from ..strings import Strings
from .tables import Options, Table, read_table

_PROBES = 100  # paths tried in the search for the images' folder
_YES, _NO = ("1", "true", "yes"), ("0", "false", "no")


def load_list(path: Path, options: Options) -> Data:
    table = read_table(path, options)
    data = labelled(table, samples(table), options.get("unlabelled"))
    left_out = {"titles and repeated headers": table.frame.attrs["skipped"], **data.left_out}
    return replace(data, left_out=left_out, table=partial(_frame, path, options))


def _frame(path: Path, options: Options) -> Any:
    return read_table(path, options).frame


def samples(table: Table) -> Split:
    """Every row's picture or text, with no label."""
    rows = np.arange(len(table.frame))
    if "text" in table.columns:
        ids = table.keys("id") if "id" in table.columns else rows
        return Split(ids, np.full_like(rows, -1), texts=Strings(table["text"]), rows=rows)
    paths, root = locate(table.keys("path"), table.source)
    if root is None:
        first = table.source.absolute().parent / paths[0]
        raise InputError(f"no image was found: {table.where(0)} points to {first}")
    for row, path in enumerate(paths):  # a spreadsheet has units, headings and notes too
        if not is_image_name(path) and not os.path.isfile(root / path):
            raise InputError(f"{table.where(row)}: {path!r} is no image; delete the row")
    return Split(paths, np.full_like(rows, -1), root=root, rows=rows)


def labelled(table: Table, whole: Split, unlabelled: str | None) -> Data:
    labels = table.labels(unlabelled)
    whole, splits = replace(whole, labels=labels.indices), _splits(table)
    empty = np.asarray(table["text"] == "") if whole.texts else np.zeros(len(whole), bool)
    parts = {name: whole.where((splits == name) & ~empty) for name in sorted({"train", *splits})}
    train, left_out = parts.pop("train"), {"rows without a text": int(empty.sum())}
    kind = "text" if whole.texts else "list"
    return Data(train, labels.classes, kind, parts, columns=table.columns, left_out=left_out)


def _splits(table: Table) -> np.ndarray:
    if "split" not in table.columns:
        return np.full(len(table.frame), "train", object)
    codes, words = table["split"].factorize()
    meanings = {}
    if flagged := flagged_split(table.columns["split"]):
        other = "test" if flagged == "train" else "train"
        meanings = dict.fromkeys(_YES, flagged) | dict.fromkeys(_NO, other)
    names = [split_name(word, within=True) or meanings.get(word.lower()) for word in words]
    if None in names:
        problem = f"the split {words[names.index(None)]!r} is none of train, val and test"
        table.refuse(codes == names.index(None), f"{problem}; or add --split-column none")
    return np.array(names, object)[codes]


def locate(keys: Strings, listing: Path, root: Path | None = None) -> tuple[Strings, Path | None]:
    """The keys as paths, and the folder that holds most of them: `root`, or one near the list."""
    paths = Strings(key.replace("\\", "/") for key in keys)
    folder = listing.absolute().parent
    nearby = [folder, folder / listing.stem, folder / "images", folder.parent, Path.cwd()]
    roots = [root] if root else nearby
    found = [sum(os.path.isfile(r / path) for path in islice(paths, _PROBES)) for r in roots]
    return paths, roots[found.index(max(found))] if any(found) else None
