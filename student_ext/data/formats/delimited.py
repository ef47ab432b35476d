"""From a text file to its cells: the separator, the header, and every row with its line."""

import csv
import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import FORMULA, IMAGE_SUFFIXES, is_image_name
from ..names import ID_COLUMNS, KNOWN_COLUMNS, LABEL_COLUMNS, SPLIT_WORD, plain

_HEAD = 200  # lines that decide the separator, and hold the header
_LONGEST_CELL = 1 << 24
_NONE = "\x1f"  # the separator of a single column
_COMMENT = ("sep=", "# ")  # Excel's hint, and numpy.savetxt's header
_unescape = re.compile(f"^'(?={FORMULA})").sub
# PATH LABEL [SPLIT], where the path and the label may hold spaces and commas.
_LISTED = re.compile(
    rf"([^\t]+(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})) +([^,;|\s].*?)", re.IGNORECASE
)
_WITH_SPLIT = re.compile(rf"{_LISTED.pattern} +({SPLIT_WORD})", re.IGNORECASE)
# A word that may be a column of its own, at either end of a listed label. "train" is a usual noun.
_CELL = rf"(-?[\d.]+|(?!train$)({SPLIT_WORD}))"
_SEVERAL = re.compile(rf"{_CELL}\s.*|.*\s{_CELL}", re.IGNORECASE)


def read_csv(path: str | Path, named: Collection[str] = ()) -> Any:
    """A table as a DataFrame of text, indexed by line. A row that holds one of `named` is its
    header. Cells that a short row lacks are None, and `attrs` tells what else the file held."""
    import pandas as pd

    path, named = Path(path), set(map(plain, named))
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    lines = _lines(path)
    if {".json", ".jsonl"} & {*path.suffixes} or re.match(r'[\s[]*\{\s*"', "".join(lines[:3])):
        return _json_lines(path, lines)
    if column := re.match(r'"[^"]*"\n"1"([ \t,;])', "\n".join(lines[:2])):
        lines[0] = '""' + column[1] + lines[0]  # R's vector, or the heading would pass for a title
    separator = _separator(path, lines[:_HEAD], named)
    rows = {n: row for n, row in _rows(path, lines, separator) if any(row) or row == ("",)}
    at, count = _header(rows, named), len(rows)
    header = rows.get(at, ())
    first = at + 1 if at else next((n for n in rows if not rows[n][0].startswith(_COMMENT)), 0)
    # A class may be called "label", but a whole header again comes from joining two files.
    rows = {n: row for n, row in rows.items() if n >= first and (row != header or len(row) == 1)}
    if not rows:
        raise InputError(f"{path} holds no rows of data")
    width = Counter(map(len, rows.values())).most_common(1)[0][0]
    if at and width == len(header) + 1 and any(row[-1] for row in rows.values()):
        bare = separator == "\t" and plain(header[0]) not in ID_COLUMNS
        if lines[at - 1][0] == '"' or (bare and all(row[0].isdecimal() for row in rows.values())):
            header = ("", *header)  # R's write.table has no heading for its row names
    names = list(header) or [f"column{n + 1}" for n in range(width)]
    while not names[-1]:
        names.pop()
    headings = {"", *KNOWN_COLUMNS, *(name.lower() for name in header if not name.isdecimal())}
    for line, row in rows.items():
        if headings.issuperset(map(str.lower, row)) and len({*row} - {""}) > 1:
            raise InputError(
                f"{path}, line {line} looks like a header amid the rows; leave one header, at the"
                " top, and the columns in one order"
            )
        if any(row[len(names) :]):
            raise InputError(
                f"{path}, line {line}: {len(row)} fields where {len(names)} are expected;"
                " put a value that holds the separator in quotes"
            )
        if len(row) != len(names):
            rows[line] = (*row, *[None] * len(names))[: len(names)]
    frame = pd.DataFrame(list(rows.values()), list(rows), names, dtype=object)
    frame = frame.loc[:, [bool(at and n) or any(frame.iloc[:, i]) for i, n in enumerate(names)]]
    frame.attrs = {"header": at, "separator": separator, "skipped": count - len(rows) - bool(at)}
    return frame


def _lines(path: Path) -> list[str]:
    try:
        blob = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        text = blob.decode().replace("\ufeff", "")  # joined files have a mark each
        return [line.rstrip(" ") for line in re.split(r"\r\n?|\n", text)]
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    except UnicodeDecodeError as error:
        line = blob.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line} is not UTF-8 text: save it as 'CSV UTF-8'") from None


def _json_lines(path: Path, lines: list[str]) -> Any:
    import pandas as pd

    records: dict[int, Any] = {}
    for number, line in enumerate(lines, 1):
        try:
            records |= {number: {**json.loads(line)}} if line.strip() else {}
        except (ValueError, TypeError):
            raise InputError(f"{path}, line {number}: expected one JSON object a line") from None
    frame = as_text(pd.DataFrame(list(records.values()), list(records), dtype=object))
    frame.attrs = {"header": 0, "separator": _NONE, "skipped": 0}
    return frame


def as_text(frame: Any) -> Any:
    cells = frame.astype(object).where(frame.notna(), "")
    return cells.map(lambda cell: str(cell).strip()).astype(object).rename(columns=str)


def _separator(path: Path, head: list[str], named: set[str]) -> Any:
    """The character that cuts a header, or most rows alike; or a pattern for whole lines."""
    head = [line for line in head if line.strip() and not line.startswith(_COMMENT)] or [""]
    for pattern in (_WITH_SPLIT, _LISTED):
        if 2 * sum(bool(pattern.fullmatch(line)) for line in head) > len(head):
            return pattern
    if plain(head[0].strip('"')) in {*LABEL_COLUMNS, "text", *named}:
        return _NONE
    # Spaces part cells only if no first word comes twice: `big dog` is one label.
    words = {line.split(None, 1)[0] for line in head if line}
    spaced = path.suffix.lower() not in (".csv", ".tsv") and len(words) == len(head)
    fits = {_NONE: 0.0}
    for mark in "\t;,|" + " " * (spaced or '" "' in head[0] or is_image_name(head[-1])):
        rows = list(csv.reader(head, delimiter=mark, skipinitialspace=True))
        if len({*KNOWN_COLUMNS, *named} & {*map(plain, rows[0])}) > 1:
            return mark
        widths = Counter(map(len, rows))
        if 2 * widths.pop(1, 0) < len(rows) and (mark != " " or len(fits) == 1):
            fits[mark] = max(widths.values()) / len(rows)
    return max(fits, key=fits.__getitem__)


def _rows(path: Path, lines: list[str], separator: Any) -> Iterator[tuple[int, Any]]:
    if isinstance(separator, re.Pattern):
        for number, line in enumerate(map(str.strip, lines), 1):
            words = [line] if is_image_name(line) else line.split()
            if (cells := separator.fullmatch(line)) and _SEVERAL.fullmatch(cells[2]):
                raise InputError(
                    f"{path}, line {number}: {cells[2]!r} is a list, several columns or one label;"
                    " put tabs or commas between the columns"
                )
            yield number, cells.groups() if cells else tuple(words)
        return
    # pandas's own parser pads short rows, passes over stray quotes and knows no line numbers.
    ended, number = (line + "\n" for line in lines), 1
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            yield number, tuple(_unescape("", c) if "'" in c else c for c in map(str.strip, row))
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {number}: a stray quote ({error}); remove it, or put the whole value"
            " in quotes and double those inside"
        ) from None


def _header(rows: dict[int, tuple], named: set[str]) -> int:
    """The line of a row with two known names, else of a first row unlike the others, else 0."""
    top = list(takewhile(lambda n: not any(map(is_image_name, rows[n])), islice(rows, _HEAD)))
    wide = any(sum(map(bool, row)) > 1 for row in islice(rows.values(), _HEAD))

    def recurs(line: int) -> bool:
        row = rows[line]
        below = (other for n, other in rows.items() if n > line and (other != row or not wide))
        return any(a and a == b for other in below for a, b in zip(row, other, strict=False))

    known = [n for n in top if len({*KNOWN_COLUMNS, *named} & {*map(plain, rows[n])}) > 1]
    # What stands above a header is a title, unless its cells come again as those of data do.
    if known and not any(recurs(n) for n in top if n < known[0] and any(rows[n][1:])):
        return known[0]
    for line in top:
        row, names = rows[line], set(map(plain, filter(None, rows[line])))
        if row[0].startswith(_COMMENT) or (wide and row[0] and not any(row[1:])):
            continue  # a title
        if names & named or (names and not row[0]) or (names & {*LABEL_COLUMNS} and len(row) != 2):
            return line
        if top == [line] and len(rows) > 1 and row == tuple(map(str, range(len(row)))):
            return line  # as pandas heads columns that have no names
        number = any(re.fullmatch(r"[+-]?[\d.]+(e[+-]\d+)?", cell) for cell in row)
        return 0 if number or not names or recurs(line) else line
    return 0
