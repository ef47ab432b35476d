"""Cleaned data can leave its own format, for a .csv list or an .npz archive."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath

import numpy as np

from student_ext.data import Data, Split, write_csv
from student_ext.data.layouts.tables import read_table

from .filters import Changes
from .verdicts import DROP


def write_list(data: Data, changes: Changes, path: Path, folder: Path) -> None:
    """Write a table's cells as text, or else ids or paths with labels. Paths lead from `folder`."""
    names, samples = np.array([*data.classes, ""], object), changes.samples

    def relative(split: Split) -> PurePosixPath:
        return PurePosixPath(Path(os.path.relpath(split.root.resolve(), folder.resolve())))

    if data.kind == "features":
        pairs = zip(map(str, samples.ids), changes.labels, strict=True)
        return write_csv(path, ("id", "label"), ((i, names[y]) for i, y in pairs if y != DROP))
    if not (columns := samples.sources[0].columns):
        splits = [("train", samples, changes.labels)]
        splits += [(part, split, split.labels) for part, split in data.tests.items()]
        rows = (
            (str(root / str(name)), names[label], part)
            for part, split, labels in splits
            for root in [relative(split)]
            for name, label in zip(split.ids, labels, strict=True)
            if label != DROP
        )
        return write_csv(path, ("path", "label", "split"), rows)
    assert data.source and samples.rows is not None
    options = {f"{role}_column": name for role, name in columns.items() if role != "split"}
    options["encoding"] = samples.sources[0].encoding
    if "split" not in columns:
        options["split_column"] = "none"
    elif columns["split"] != "split":  # that one may come from the files' names
        options["split_column"] = columns["split"]
    frame, labelled = read_table(data.source, options).frame.fillna(""), changes.labels >= 0
    label = frame.columns.get_loc(columns["label"])
    frame.iloc[samples.rows[labelled], label] = names[changes.labels[labelled]]
    if samples.path(0):
        root, column = relative(samples), columns["path"]
        frame[column] = [cell and str(root / cell.replace("\\", "/")) for cell in frame[column]]
    kept = np.setdiff1d(np.arange(len(frame)), samples.rows[changes.labels == DROP])
    write_csv(path, frame.columns, frame.iloc[kept].itertuples(index=False))


def write_npz(data: Data, changes: Changes, path: Path) -> None:
    """Write the arrays of a torchvision data set, or a user's features, with their labels."""
    numbered = all(re.fullmatch("0|[1-9][0-9]{0,17}", name) for name in data.classes)
    numbered = numbered and (changes.labels != -1).all()  # -1 could be read as a class
    names = np.array([*map(int, data.classes)] if numbered else [*data.classes, ""])
    kept = changes.labels != DROP
    train = changes.samples.subset(kept)
    arrays: dict = {"x_train": train.array, "y_train": names[changes.labels[kept]]}
    if train.clean_labels is not None:
        arrays["y_train_clean"] = names[train.clean_labels]
    for part, split in data.tests.items():
        arrays |= {f"x_{part}": split.array, f"y_{part}": names[split.labels]}
    with open(path, "wb") as file:
        np.savez_compressed(file, **arrays)
