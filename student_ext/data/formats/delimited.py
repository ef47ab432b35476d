"""pandas reads a text table, and its rows are counted apart so that none can go missing."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError
from ..files import FORMULA, IMAGE_SUFFIXES, is_image_name
from ..names import LABEL_COLUMNS, SPLIT_WORD, plain
from ..split import Source
from .header import COMMENT, HEAD, is_header, with_header

_NONE = "\x1f"  # the separator of a single column
_unescape = re.compile(f"^'(?={FORMULA})").sub
# PATH LABEL [SPLIT], where the path and the label may hold spaces and commas.
_LISTED = re.compile(
    rf"([^\t]+(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})) +([^,;|\s].*?)", re.IGNORECASE
)
_WITH_SPLIT = re.compile(rf"{_LISTED.pattern} +({SPLIT_WORD})", re.IGNORECASE)
# A word that may be a column of its own, at either end of a listed label. "train" is a usual noun.
_CELL = rf"(-?[\d.]+|(?!train$)({SPLIT_WORD}))"
_SEVERAL = re.compile(rf"{_CELL}\s.*|.*\s{_CELL}", re.IGNORECASE)


def read_delimited(path: Path, text: str, encoding: str, named: set[str]) -> tuple[Source, Any]:
    """A table in which a row that holds one of the `named` columns is the header."""
    if " \n" in text:
        text = "\n".join(line.rstrip(" ") for line in text.split("\n"))
    text = re.sub(r'\A(?="[^"]*"\n"1"([ \t,;]))', r'""\1', text)  # R's vector has one heading
    lines = text.split("\n", HEAD)[:HEAD]
    head = [line for line in lines if line.strip() and not line.startswith(COMMENT)] or [""]
    for pattern in (_WITH_SPLIT, _LISTED):
        if 2 * sum(bool(pattern.fullmatch(line)) for line in head) > len(head):
            source = Source(path, "listed", encoding=encoding, separator=" ", quoted=False)
            text = _listed(path, text, pattern is _WITH_SPLIT)
            return with_header(source, _cells(text, text, _NONE, False), named)

    mark = _separator(path, head, named)
    rows = _outline(text, mark)
    stray = re.search(rf'(?m)(^|{re.escape(mark)}) *"', rows) if '"' in rows else None
    # Many writers of tabs never quote, but one that quotes its header does.
    if stray and (mark != "\t" or head[0].endswith('"')):
        line = 1 + rows.count("\n", 0, stray.end()) + rows.count("\r", 0, stray.end())
        raise InputError(
            f"{path}, line {line}: a stray quote; remove it, or put the whole value in quotes and"
            " double those inside"
        )
    source = Source(path, "csv", encoding=encoding, separator=mark, quoted=not stray)
    return with_header(source, _cells(text, text if stray else rows, mark, not stray), named, lines)


def _outline(text: str, mark: str) -> str:
    """The text with one row a line. A quoted cell becomes "x", and a return for each line break."""
    cell = rf'(?m)(^|{re.escape(mark)}) *"(?:[^"]++|"")*+"(?={re.escape(mark)}|$)'
    if '"' in text:
        text = re.sub(cell, lambda match: match[1] + "x" + "\r" * match[0].count("\n"), text)
    return re.sub("(?m)^ +| +(?= )", "", text) if mark == " " else text


def _cells(text: str, outline: str, mark: str, quoted: bool) -> Any:
    """pandas pads a short row and knows no line numbers, so the outline supplies both."""
    rows = outline.split("\n")
    widths = np.array([row.count(mark) + bool(row.strip() or mark in row) for row in rows])
    heights = np.array([row.count("\r") + 1 for row in rows])
    if widths.max() > np.median(widths) + 1000:  # every row would be padded to that width
        line = heights[: widths.argmax()].sum() + 1
        raise ValueError(f"line {line} has {widths.max():,} fields; put its text in quotes")
    grid = pd.read_csv(
        io.StringIO(text + "\n"),
        sep=mark,
        names=range(max(widths.max(), 1)),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    grid = grid.map(lambda cell: _unescape("", cell.strip()) if "'" in cell else cell.strip())
    grid = grid.astype(object).where(np.arange(grid.shape[1]) < widths[:, None], None)
    return grid.set_axis(heights.cumsum() - heights + 1)


def _separator(path: Path, head: list[str], named: set[str]) -> str:
    """The character that cuts a header, or else the one that cuts most rows alike."""
    if plain(head[0].strip('"')) in {*LABEL_COLUMNS, "text", *named}:
        return _NONE
    # Spaces part cells only if no first word comes twice: `big dog` is one label.
    words = {line.split(None, 1)[0] for line in head if line}
    spaced = path.suffix.lower() not in (".csv", ".tsv") and len(words) == len(head)
    fits = {_NONE: 0.0}
    for mark in "\t;,|" + " " * (spaced or '" "' in head[0] or is_image_name(head[-1])):
        if is_header(head[0].replace('"', "").split(mark), named):
            return mark
        widths = Counter(row.count(mark) for row in _outline("\n".join(head), mark).split("\n"))
        rows = widths.total()
        if 2 * widths.pop(0, 0) < rows and (mark != " " or len(fits) == 1):
            fits[mark] = max(widths.values()) / rows
    return max(fits, key=fits.__getitem__)


def _listed(path: Path, text: str, split: bool) -> str:
    rows = [listed_cells(line.strip(), split) for line in text.split("\n")]
    for number, cells in enumerate(rows, 1):
        if len(cells) > 1 and _SEVERAL.fullmatch(cells[1]):
            raise InputError(
                f"{path}, line {number}: {cells[1]!r} is a list, several columns or one label;"
                " put tabs or commas between the columns"
            )
    return "\n".join(map(_NONE.join, rows))


def listed_cells(line: str, split: bool) -> list[str]:
    """The cells of a line of PATH LABEL, or with `split` of PATH LABEL SPLIT."""
    if match := (_WITH_SPLIT if split else _LISTED).fullmatch(line):
        return list(match.groups())
    return [line] if is_image_name(line) else line.split()
