"""Cleaned data as a list, an archive or class folders. `samples` has DROP among its labels."""

from __future__ import annotations

import os
import re
import shutil
from itertools import count
from pathlib import Path, PurePosixPath

import numpy as np

from student_ext.data import Data, InputError, Split, replacing, write_csv
from student_ext.data.layouts.tables import read_table
from student_ext.progress import counted

from .verdicts import DROP


def write_list(data: Data, samples: Split, path: Path, folder: Path) -> None:
    """The source's own table, or else one of ids or paths. Paths lead from `folder`."""
    names, splits = np.array([*data.classes, ""], object), {"train": samples, **data.tests}

    def relative(split: Split) -> str:
        return Path(os.path.relpath(split.root.resolve(), folder.resolve())).as_posix()

    if data.kind == "features":
        pairs = zip(map(str, samples.ids), samples.labels, strict=True)
        return write_csv(path, ("id", "label"), ((i, names[y]) for i, y in pairs if y != DROP))
    if not data.columns:
        rows = (
            (str(PurePosixPath(root, str(name))), names[label], part)
            for part, split in splits.items()
            for root in [relative(split)]
            for name, label in zip(split.ids, split.labels, strict=True)
            if label != DROP
        )
        return write_csv(path, ("path", "label", "split"), rows)
    assert samples.rows is not None
    options = {f"{role}_column": name for role, name in data.columns.items()}
    options = {"split_column": "none", "encoding": samples.sources[0].encoding} | options
    if (data.source or Path()).is_dir():
        options.pop("split_column")
    frame, labelled = (
        read_table(data.source or Path(), options).frame.fillna(""),
        samples.labels >= 0,
    )
    label = frame.columns.get_loc(data.columns["label"])
    frame.iloc[samples.rows[labelled], label] = names[samples.labels[labelled]]
    if samples.path(0):
        root, column = relative(samples), data.columns["path"]
        frame[column] = [str(PurePosixPath(root, p.replace("\\", "/"))) for p in frame[column]]
    kept = np.setdiff1d(np.arange(len(frame)), samples.rows[samples.labels == DROP])
    write_csv(path, frame.columns, frame.iloc[kept].itertuples(index=False))


def write_npz(data: Data, samples: Split, path: Path) -> None:
    numbered = all(re.fullmatch("0|[1-9][0-9]{0,17}", name) for name in data.classes)
    names = np.array([*map(int, data.classes), -1] if numbered else [*data.classes, ""])
    splits = [samples.subset(samples.labels != DROP), *data.tests.values()]
    arrays: dict = {}
    for part, split in zip(("train", "test", "val")[: len(splits)], splits, strict=True):
        arrays |= {f"x_{part}": split.array, f"y_{part}": names[split.labels]}
        if split.clean_labels is not None:
            arrays[f"y_{part}_clean"] = names[split.clean_labels]
    with replacing(path, binary=True) as file:
        np.savez_compressed(file, **arrays)


def write_folders(data: Data, given: np.ndarray, samples: Split, folder: Path) -> dict[int, str]:
    """Copy the pictures. Returns the new paths of those that changed class or name."""
    names = [*data.classes, "unlabelled"]
    if data.kind != "folder":
        _check_folder_names(data.classes)
    for part, split in data.tests.items():
        _copy(data.kind, names, split.labels, split, folder, part)
    return _copy(data.kind, names, given, samples, folder, "train" if data.tests else "")


def _check_folder_names(classes: list[str]) -> None:
    seen = set()
    for name in classes:
        if re.search(r"^\.|[/\\\0]", name) or name.casefold() in seen:
            raise InputError(f"the class {name!r} cannot have a folder of that name; rename it")
        seen.add(name.casefold())


def _copy(
    kind: str, names: list[str], given: np.ndarray, split: Split, folder: Path, part: str
) -> dict[int, str]:
    paths = {}
    kept = np.flatnonzero(split.labels != DROP)
    moved = split.labels != given
    # Those that stay go first, so that only a newcomer ever needs another name.
    order = kept[np.argsort(moved[kept], kind="stable")].tolist()
    for row in map(order.__getitem__, counted(range(len(order)), f"Copying {part}".strip())):
        name, source = PurePosixPath(str(split.ids[row])), split.path(row)
        inner = Path(*name.parts[1:]) if kind == "folder" else Path(name.name.lstrip("."))
        if source is None:  # a shard's name, and the key within it
            inner = Path(re.sub(r"[^\w-]", "_", str(name))[-200:] + ".png")
        wanted = target = folder / part / names[split.labels[row]] / inner
        for n in count(2):
            if not target.exists():
                break
            target = wanted.with_stem(f"{wanted.stem}-{n}")
        target.parent.mkdir(parents=True, exist_ok=True)
        if source is None:
            split.image(row).save(target)
        else:
            shutil.copy2(source, target)
        if moved[row] or target != wanted:
            paths[row] = target.relative_to(folder).as_posix()
    return paths
