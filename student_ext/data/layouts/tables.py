"""Which column of a table holds what."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..files import is_image_name
from ..formats.delimited import read_csv
from ..labels.classes import Labels, encode, reject_slips
from ..names import ID_COLUMNS, LABEL_COLUMNS, PATH_COLUMNS, flagged_split, plain, split_name
from ..strings import Strings

Options = Mapping[str, str | None]  # keyed as COLUMN_OPTIONS
_ROLES = ("label", "path", "text", "id", "split")
_ROW_NAMES = re.compile(r"|Unnamed: 0(\.\d+)?|\.\.\.1")  # as pandas and R save theirs, and again


@dataclass(frozen=True, eq=False)
class Table:
    source: Path
    frame: Any  # a DataFrame of text, indexed by line
    columns: dict[str, str]  # role -> name

    def __getitem__(self, role: str) -> Any:
        return self.frame[self.columns[role]]

    def where(self, row: int) -> str:
        place = self.frame.index[row]
        return f"{self.source}, {place if isinstance(place, str) else f'line {place}'}"

    def refuse(self, rows: Iterable[object], problem: str) -> None:
        """Stop at the first of the marked rows, if there is one."""
        if (marked := np.array(rows, bool)).any():
            raise InputError(f"{self.where(int(marked.argmax()))}: {problem}")

    def keys(self, role: str) -> Strings:
        self.refuse(self[role] == "", f"the {role} is missing")
        return Strings(self[role])

    def labels(self, unlabelled: str | None = None) -> Labels:
        codes, spellings = self["label"].factorize()
        labels = encode(codes, list(spellings), self.where, unlabelled)
        reject_slips(labels, self.where)
        return labels


def read_table(path: Path, options: Options, samples: bool = True, labelled: bool = True) -> Table:
    """With `samples`, each row must give a picture or a text; with `labelled`, a label."""
    frame = read_csv(path, [name for role in _ROLES if (name := options.get(f"{role}_column"))])
    table = Table(path, frame, choose_columns(path, frame, options, samples, labelled))
    for role in table.columns:
        table.refuse(table[role].isna(), f"the row ends before its {role}; is a separator missing?")
    if frame.shape[1] > 1 and re.fullmatch("(?i)((grand )?total|sum):?", frame.iloc[-1, 0] or ""):
        table.refuse(frame.index == frame.index[-1], "a row of totals is no sample; delete it")
    if labelled and isinstance(mark := frame.attrs["separator"], str):
        # Two stray quotes make one valid cell of the rows between them.
        place, classes = frame.columns.get_loc(table.columns["label"]), set(table["label"]) - {""}
        tall = [*np.flatnonzero(np.diff(frame.index) > 1), -1]
        for row, cells in zip(tall, frame.iloc[tall].fillna("").to_numpy(), strict=True):
            rows = [line.split(mark) for line in mark.join(cells).split("\n")]
            if min(map(len, rows)) >= len(cells) and sum(r[place] in classes for r in rows) > 1:
                raise InputError(f"{table.where(row)}: a stray quote swallows the next rows")
    return table


def choose_columns(
    source: Path, frame: Any, options: Options, samples: bool, labelled: bool
) -> dict[str, str]:
    """Each role's column: the one that a flag names, else the only one that it can be."""
    left, found = list(frame.columns), dict[str, str]()
    top = {name: list(filter(None, frame.iloc[:200, i])) for i, name in enumerate(left)}

    def called(*names: str) -> list[str]:
        return next(filter(None, ([n for n in left if plain(n) == name] for name in names)), [])

    def holding(test: Any) -> list[str]:
        return [n for n in left if 2 * sum(map(bool, map(test, top[n]))) > len(top[n])]

    def take(role: str, candidates: list[str], needed: bool = False) -> None:
        if role not in found and (candidates or needed):
            if len(candidates) != 1 or left.count(candidates[0]) > 1:
                name = options.get(f"{role}_column")
                cause = f"is named {name!r}" if name else f"is plainly that of the {role}s"
                flags = "--text-column or --path-column" if role == "text" else f"--{role}-column"
                names = ", ".join(map(repr, frame.columns[:20]))
                raise InputError(f"{source}: no one column {cause}; give {flags} one of {names}")
            left.remove(found.setdefault(role, candidates[0]))

    for role in _ROLES:
        if (name := options.get(f"{role}_column")) and (role, name) != ("split", "none"):
            take(role, [name] if name in left else called(plain(name)), needed=True)
    take("label", called(*LABEL_COLUMNS))
    take("id", [name for name in called(*ID_COLUMNS) if name not in holding(is_image_name)])
    if "text" not in found:
        pictures = holding(is_image_name)
        take("path", [name for name in called(*PATH_COLUMNS) if name in pictures] or pictures)
    if "path" not in found:
        take("text", called("text", "sentence"))
        take("path", [] if "text" in found else called(*PATH_COLUMNS))
    if options.get("split_column") != "none":
        # Beside "bus", "train" is a class. A column such as is_valid may mean a split, or not.
        held = {n: {split_name(c) for c in set(frame[n]) if c} for n in left if len({*top[n]}) < 9}
        classes = [{None}, set()] + [{"train", None}] * ("label" not in found)
        take("split", called("split", "partition") or [n for n in held if held[n] not in classes])
        take("split", [], samples and any(map(flagged_split, left)))
    index = [name for name in left if _ROW_NAMES.fullmatch(name)]
    take("id", [] if "path" in found else index[:1])
    left[:] = [name for name in left if name not in index]
    take("text", [], needed=samples and "path" not in found)
    if len(left) + ("label" in found) == 2 and not found.keys() & {"path", "text", "id"}:
        take("id", [name for name in left if frame[name].is_unique][:1])
    if labelled:
        take("label", left, needed=True)
    return {role: found[role] for role in _ROLES if role in found}
