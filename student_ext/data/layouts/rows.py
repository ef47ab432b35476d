"""Each row of a table is a sample: a picture, the path of one, or a text."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..files import is_image_name, nearby
from ..names import UNLABELLED_SPLIT, flagged_split, part_name
from ..options import Options
from ..split import Split, strings
from .tables import Table, is_shards, read_table

_PROBES = 100  # paths tried in the search for the images' folder
_YES, _NO = ("1", "true", "yes"), ("0", "false", "no")


def load_rows(path: Path, options: Options) -> dict[str, Split]:
    table = read_table(path, options)
    codes, names = _splits(table)
    table.frame.loc[(names == UNLABELLED_SPLIT)[codes], table.columns["label"]] = ""
    names[names == UNLABELLED_SPLIT] = "train"
    labels = table.labels(options.get("unlabelled"))
    whole = replace(samples(table), labels=labels)
    role, sample = ("path", "picture") if whole.has_images else ("text", "text")
    empty = np.asarray(table[role] == "")
    table.sources[0].left_out[f"rows without a {sample}"] = int(empty.sum())
    return {n: whole.subset((names == n)[codes] & ~empty) for n in sorted({"train", *names})}


def samples(table: Table) -> Split:
    """Every row's picture or text, with no label."""
    rows = np.arange(len(table.frame))
    split = Split(rows, np.full_like(rows, -1), rows=rows, sources=table.sources)
    if "text" in table.columns:
        split = replace(split, texts=strings(table["text"].tolist()))
    elif table.columns["path"] not in table.sources[0].pictures:
        paths, root = locate(table["path"].tolist(), table.sources[0].path)
        if root is None:
            first = table.sources[0].path.absolute().parent / paths[0]
            raise InputError(f"no image was found: {table.where(0)} points to {first}")
        for row, path in enumerate(paths):  # a spreadsheet has units, headings and notes too
            if path and not is_image_name(path) and not os.path.isfile(root / path):
                raise InputError(f"{table.where(row)}: {path!r} is no image; delete the row")
        return replace(split, ids=paths, root=root)
    if table.source.is_dir() or is_shards(table.source):
        folder = table.source if table.source.is_dir() else table.source.parent
        shards = [(s.path.relative_to(folder).as_posix(), s.places) for s in table.sources]
        ids = (f"{name}/{place}" for name, places in shards for place in places.tolist())
        return replace(split, ids=strings(ids))
    return replace(split, ids=table.keys("id")) if "id" in table.columns else split


def _splits(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Row i is in the split `names[codes[i]]`."""
    if "split" not in table.columns:
        return np.zeros(len(table.frame), int), np.array(["train"], object)
    codes, words = table["split"].factorize()
    meanings = {}
    if flagged := flagged_split(table.columns["split"]):
        other = "test" if flagged == "train" else "train"
        meanings = dict.fromkeys(_YES, flagged) | dict.fromkeys(_NO, other)
    names = [part_name(word) or meanings.get(word.lower()) for word in words]
    if None in names:
        problem = f"the split {words[names.index(None)]!r} is none of train, val and test"
        table.refuse(codes == names.index(None), f"{problem}; or add --split-column none")
    return codes, np.array(names, object)


def locate(
    keys: Iterable[str], listing: Path, root: Path | None = None
) -> tuple[np.ndarray, Path | None]:
    """The keys as paths, and the folder that holds most of them: `root`, or one near the list."""
    paths = strings(key.replace("\\", "/") for key in keys)
    roots = [root] if root else nearby(listing)
    found = [sum(os.path.isfile(r / path) for path in paths[:_PROBES]) for r in roots]
    return paths, roots[found.index(max(found))] if any(found) else None
