"""The one reader of label tables (CSV or text), and the writer of tables for spreadsheets."""

from __future__ import annotations

import csv
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from .errors import InputError
from .files import FORMULA, IMAGE_SUFFIXES, is_image_name
from .labels import Labels, encode, is_missing, reject_slips, whole_number
from .strings import Strings

# Column names, best first, without case, spaces and punctuation.
LABEL_COLUMNS = (
    *("label", "labels", "givenlabel", "noisylabel", "class", "classname", "labelname"),
    *("category", "target", "y", "classid", "labelid"),
)
PATH_COLUMNS = ("path", "filepath", "imagepath", "filename", "file", "image", "imagename", "img")
ID_COLUMNS = ("id", "sampleid", "imageid")

_SPACE = " "  # as a separator: any run of white space
_SEPARATORS = ("\t", ";", ",", _SPACE)
_HEAD = 200  # lines that decide the layout
_TITLE = 20  # lines in which a header may stand
_AFTER_PATH = re.compile(
    rf"(.+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.*)", re.IGNORECASE
)


@dataclass(frozen=True, eq=False)
class Table:
    labels: Labels
    keys: Strings | None  # each row's id or path, if the file has them
    splits: Strings | None  # the "split" column
    lines: np.ndarray  # each row's line in the file, from 1


@dataclass(frozen=True)
class _Layout:
    separator: str
    skip: int  # lines above the data
    width: int
    label: int  # column numbers
    key: int | None
    split: int | None = None


def read_table(path: Path, *, paths: bool = False, column: str | None = None) -> Table:
    """The labels in a file, from `column` if given. With `paths`, each row names an image."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            head = list(islice(file, _HEAD))
            layout = _header(path, head, paths, column) or _headerless(path, head, paths)
            return _read(path, chain(head, file), layout)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from None
    except csv.Error as error:
        raise InputError(f"{path} is not a valid CSV file: {error}") from None


def _read(path: Path, lines: Iterable[str], layout: _Layout) -> Table:
    keys, splits = Strings(), Strings()
    spellings: dict[str, int] = {}
    codes, numbers = array("q"), array("q")
    for number, cells in _rows(islice(lines, layout.skip, None), layout.separator):
        number += layout.skip
        if len(cells) > layout.width:
            raise InputError(
                f"{path}, line {number}: {len(cells)} fields where {layout.width} are expected;"
                f" put a value that contains {layout.separator!r} in quotes"
            )
        if len(cells) <= layout.label:
            found = layout.separator.join(cells)[:60]
            raise InputError(f"{path}, line {number}: the label is missing after {found!r}")
        cells += [""] * (layout.width - len(cells))
        if "\n" in (label := cells[layout.label]):
            raise InputError(f"{path}, line {number}: a line break or an open quote in the label")
        if layout.key is not None:
            if not cells[layout.key]:
                raise InputError(f"{path}, line {number}: the id or path is missing")
            keys.append(cells[layout.key])
        if layout.split is not None:
            splits.append(cells[layout.split].lower())
        codes.append(spellings.setdefault(label, len(spellings)))
        numbers.append(number)
    if not codes:
        raise InputError(f"{path} holds no labels")
    if keys and keys[-1].lower().rstrip(":") in ("total", "grand total", "sum"):
        raise InputError(f"{path}, line {numbers[-1]}: a row of totals is no sample; delete it")

    def where(row: int) -> str:
        return f"{path}, line {numbers[row]}"

    labels = encode(np.asarray(codes), list(spellings), where)
    reject_slips(labels, where)
    return Table(labels, keys or None, splits or None, np.asarray(numbers))


def _rows(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its first line's number and no empty cells at its end."""
    if separator == _SPACE:
        for number, line in enumerate(map(str.strip, lines), 1):
            if line:
                # Paths and class names may hold spaces too, so cut after the file's suffix.
                match = _AFTER_PATH.fullmatch(line)
                yield number, list(match.groups()) if match else line.split(None, 1)
        return
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    number = 1
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells
        number = reader.line_num + 1


def _header(path: Path, head: list[str], paths: bool, column: str | None) -> _Layout | None:
    """The layout that the most header-like of the first lines gives, if any is one."""
    key_names = PATH_COLUMNS + ID_COLUMNS if paths else ID_COLUMNS + PATH_COLUMNS
    label_names = (_plain(column),) if column else LABEL_COLUMNS
    found: list[tuple[tuple[int, ...], _Layout]] = []
    for separator in _separators(path):
        rows = list(_rows(head, separator))
        for position, (number, cells) in enumerate(rows[:_TITLE]):
            below = [row for _, row in rows[position + 1 :]]
            names = [_plain(cell) for cell in cells]
            label, key = _column(names, label_names), _column(names, key_names)
            known = (label is not None) + (key is not None)
            if label is None and key is not None and len(names) == 2 and not column:
                label = 1 - key
            if label is None or any(map(is_image_name, cells)):
                continue
            # A class may well be called "target", and a header does not come again.
            if known == 1 and sum(row[label : label + 1] == [cells[label]] for _, row in rows) > 1:
                continue
            if key is None:
                # A column of file names, or the unnamed index that pandas writes.
                files = [
                    i for i, cell in enumerate(below[0] if below else []) if is_image_name(cell)
                ]
                key = files[0] if files else 0 if not cells[0] else None
            if paths and key is None:
                raise InputError(f"{path}, line {number}: no column is named 'path'")
            width = max(len(cells), (key or 0) + 1)
            layout = _Layout(separator, number, width, label, key, _column(names, ("split",)))
            fitting = sum(len(row) == width for row in below) - len(below)
            found.append(((known, width > 1, fitting, -number), layout))
    if column and not found:
        raise InputError(f"{path} has no column named {column!r}")
    return max(found, key=lambda entry: entry[0])[1] if found else None


def _headerless(path: Path, head: list[str], paths: bool) -> _Layout:
    """One label a line, or two fields: an id or a path, and a label."""
    # Excel's separator hint, and comments as numpy.savetxt writes them.
    skip = len(list(takewhile(lambda line: line.startswith(("sep=", "# ")), head)))
    for separator in _separators(path):
        rows = list(_rows(head[skip:], separator))
        split = [cells for _, cells in rows if len(cells) > 1]
        if 2 * len(split) <= len(rows) or (separator != _SPACE and _cut_wrongly(split)):
            continue
        key = int(is_image_name(split[-1][1]) and not is_image_name(split[-1][0]))
        if not paths and not _has_ids(split, key, separator):
            if separator == _SPACE or path.suffix.lower() == ".txt":
                continue
            raise _needs_header(path, rows[0][0] + skip, split[0])
        number, first = rows[0]
        if 2 * sum(len(cells) > 2 for cells in split) > len(split):
            raise _needs_header(path, number + skip, first)
        if len(first) == 2 and _is_heading(first, split[1:], key):
            skip += number
        return _Layout(separator, skip, 2, 1 - key, key)
    return _one_column(path, head, skip, paths)


def _one_column(path: Path, head: list[str], skip: int, paths: bool) -> _Layout:
    rows = list(_rows(head[skip:], ","))
    if rows and (paths or is_image_name(rows[-1][1][0])):
        raise InputError(f"{path}: expected an image's path and its label on each line")
    numeric = [whole_number(cells[0]) is not None for _, cells in rows]
    if len(rows) > 1 and not numeric[0] and all(numeric[1:]) and not is_missing(rows[0][1][0]):
        skip += rows[0][0]  # a word above numbers is their heading
    # Spreadsheets may leave a separator at the end of each line.
    trailing = [s for s in ",;" if head and all(line.rstrip().endswith(s) for line in head[skip:])]
    return _Layout(trailing[0] if trailing else "\t", skip, 1, 0, None)


def _has_ids(rows: list[list[str]], key: int, separator: str) -> bool:
    """Whether the lines hold an id and a label, rather than one label of two words."""
    if is_image_name(rows[-1][key]):
        return True
    distinct = len({cells[key] for cells in rows}) == len(rows)
    return distinct and (separator != _SPACE or any(map(str.isdigit, "".join(rows[-1]))))


def _cut_wrongly(rows: list[list[str]]) -> bool:
    """Whether these came from lines such as `a.jpg tench, Tinca tinca`, cut at the comma."""
    return all(_AFTER_PATH.fullmatch(cells[0]) and not is_image_name(cells[0]) for cells in rows)


def _is_heading(first: list[str], rest: list[list[str]], key: int) -> bool:
    """Whether the first row is unlike the others in both fields, whatever its words are."""
    keys, labels = {cells[key] for cells in rest}, {cells[1 - key] for cells in rest}
    if not first[key]:
        return True
    if not rest or first[1 - key] in labels or whole_number(first[1 - key]) is not None:
        return False
    kinds = (is_image_name, lambda text: any(map(str.isdigit, text)))
    return any(all(map(kind, keys)) and not kind(first[key]) for kind in kinds)


def _needs_header(path: Path, number: int, cells: list[str]) -> InputError:
    return InputError(
        f"{path}, line {number}: cannot tell which of {', '.join(cells[:8])} is the label;"
        " name its column 'label' in a header row"
    )


def _separators(path: Path) -> Sequence[str]:
    return _SEPARATORS[:-1] if path.suffix.lower() in (".csv", ".tsv") else _SEPARATORS


def _plain(name: str) -> str:
    return re.sub(r"[\s_#.-]", "", name.casefold())


def _column(names: list[str], wanted: Sequence[str]) -> int | None:
    return next((names.index(name) for name in wanted if name in names), None)


def read_csv(path: str | Path) -> Any:
    """A table with a header as a DataFrame of text, indexed by line."""
    import pandas as pd

    frame = pd.read_csv(path, dtype=str, na_filter=False)
    frame.index += 2
    return frame.map(lambda cell: re.sub(f"^'(?={FORMULA})", "", cell))
