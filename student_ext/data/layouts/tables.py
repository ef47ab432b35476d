"""The rows of a table or of many shards, with the role of each column."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from ..errors import InputError
from ..files import contents, walk
from ..formats import SHARDS, TARS, read_file
from ..labels.classes import class_names, reject_slips
from ..names import part_name
from ..options import NO_OPTIONS, Options
from ..split import Source, source_of, strings
from .columns import ROLES, choose_columns

_LONGEST_CELL = 1 << 24
_PARTITION = re.compile("([^/=]+)=([^/]*)/")
_TOTAL = re.compile("((grand )?total|sum):?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Table:
    source: Path
    frame: Any  # a DataFrame of text, indexed by place
    columns: dict[str, str]  # role -> name
    sources: tuple[Source, ...]

    def __getitem__(self, role: str) -> Any:
        return self.frame[self.columns[role]]

    def where(self, row: int) -> str:
        source = source_of(self.sources, row)
        unit = {"tar": "key", "csv": "line", "listed": "line", "jsonl": "line"}
        return f"{source.path}, {unit.get(source.format, 'row')} {self.frame.index[row]}"

    def refuse(self, rows: Iterable[object], problem: str) -> None:
        """Stop at the first of the marked rows, if there is one."""
        if (marked := np.array(rows, bool)).any():
            raise InputError(f"{self.where(int(marked.argmax()))}: {problem}")

    def keys(self, role: str) -> np.ndarray:
        self.refuse(self[role] == "", f"the {role} is missing")
        return strings(self[role].tolist())

    def labels(self, unlabelled: str | None = None) -> np.ndarray:
        codes, spellings = self["label"].factorize()
        labels = class_names(codes, list(spellings), self.where, unlabelled)
        reject_slips(labels, self.where)
        return labels


def is_shards(source: Path) -> bool:
    """Whether this is a shard, or a folder that has more of them than pictures, and no classes."""
    if not source.is_dir():
        return source.name.lower().endswith(SHARDS)
    folders, images = contents(source)
    # img2dataset keeps the pictures of 00000.parquet in 00000/.
    folders = [n for n in folders if not (n.isdecimal() and (source / f"{n}.parquet").exists())]
    return not any(any(walk(source / n)) for n in folders) and len(_shards(source)) > len(images)


def _shards(folder: Path) -> list[Path]:
    paths = [folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True))]
    saved = [
        p.parent
        for p in paths
        if p.name == "state.json" and p.with_name("dataset_info.json").exists()
    ]
    found = [path for path in paths if path.name.lower().endswith(SHARDS) and path.is_file()]
    # img2dataset writes each tar file's metadata beside it, as Parquet.
    beside = {path.with_suffix(".parquet") for path in found if path.name.endswith(TARS)}
    return saved + [path for path in found if path not in beside]


def read_table(
    path: Path,
    options: Options,
    samples: bool = True,
    labelled: bool = True,
    usual: Options = NO_OPTIONS,
) -> Table:
    """With `samples`, each row must give a picture or a text; with `labelled`, a label.

    The `usual` options apply only where the table has such a column.
    """
    import pandas as pd

    named = [name for role in ROLES for o in (options, usual) if (name := o.get(f"{role}_column"))]
    files = _shards(path) if path.is_dir() else [path]
    parts = [part for file in files for part in read_file(file, named, options.get("encoding"))]
    if not (parts := [(source, frame) for source, frame in parts if len(frame)]):
        raise InputError(f"{path} holds no rows of data")
    for source, part in parts:  # pandas and Spark move a partition's column into folders' names
        for name, value in _PARTITION.findall(source.path.relative_to(path).as_posix()):
            part[unquote(name)] = unquote(value).removeprefix("__HIVE_DEFAULT_PARTITION__")
    if (path.is_dir() or len(parts) > 1) and not options.get("split_column"):
        _name_splits(path, parts)
    frames = [frame for _, frame in parts]
    frame = pd.concat(frames).fillna("") if len(frames) > 1 else frames[0]
    pictures = list(dict.fromkeys(name for source, _ in parts for name in source.pictures))
    columns = choose_columns(path, frame, options, samples, labelled, usual, pictures)
    numbered = {name for source, _ in parts for name in source.named}
    sources, first, label = [], 0, columns.get("label")
    for source, part in parts:
        if columns.get("path") in pictures and columns["path"] not in source.pictures:
            raise InputError(f"{source.path} has no pictures called {columns['path']!r}")
        unnamed = label in numbered and label not in source.named
        if unnamed and any(map(str.isdecimal, part.get(label, []))):
            raise InputError(f"{source.path} numbers its classes, which the other shards name")
        sources.append(replace(source, places=part.index, first=first, columns=columns))
        first += len(part)
    _check_rows(table := Table(path, frame, columns, tuple(sources)))
    return table


def _name_splits(folder: Path, parts: list[tuple[Source, Any]]) -> None:
    """Give each part a column `split`, if the names of the files or sheets tell it."""
    names = [source.sheet or str(source.path.relative_to(folder)) for source, _ in parts]
    splits = [part_name(name) for name in names]
    if set(splits) == {"train"}:  # the Hub's name for a whole set, which a column may divide
        return
    for name, split, (_, frame) in zip(names, splits, parts, strict=True):
        if split:
            frame["split"] = split
        elif any(splits):
            raise InputError(
                f"{folder / name} has no split in its name, as the other shards do; rename it, or"
                " add --split-column none"
            )


def _check_rows(table: Table) -> None:
    frame, source = table.frame, table.sources[0]
    for role in table.columns:
        table.refuse(table[role].isna(), f"the row ends before its {role}; is a separator missing?")
        too_long = table[role].str.len() > _LONGEST_CELL
        table.refuse(too_long, f"the {role} has over {_LONGEST_CELL:,} characters; shorten it")
    if len(source.headings) > 1 and _TOTAL.fullmatch(frame.iat[-1, 0] or ""):
        raise InputError(f"{table.where(len(frame) - 1)}: a row of totals is no sample; delete it")
    if source.format == "csv" and "label" in table.columns:
        # Two stray quotes make one valid cell of the rows between them.
        place, classes = frame.columns.get_loc(table.columns["label"]), set(table["label"]) - {""}
        tall, mark = [*np.flatnonzero(np.diff(frame.index) > 1), -1], source.separator
        for row, cells in zip(tall, frame.iloc[tall].fillna("").to_numpy(), strict=True):
            rows = [line.split(mark) for line in mark.join(cells).split("\n")]
            if min(map(len, rows)) >= len(cells) and sum(r[place] in classes for r in rows) > 1:
                raise InputError(f"{table.where(row)}: a stray quote swallows the next rows")
