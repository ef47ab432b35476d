"""A text table or a worksheet may have titles above its header, or no header at all."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from ..errors import InputError
from ..files import is_image_name
from ..names import ID_COLUMNS, KNOWN_COLUMNS, LABEL_COLUMNS, plain
from ..split import Source

HEAD = 200  # lines that decide the separator, and hold the header
COMMENT = ("sep=", "# ")  # Excel's hint, and numpy.savetxt's header


def is_header(row: Iterable[str], named: set[str]) -> bool:
    return len({*KNOWN_COLUMNS, *named} & {*map(plain, row)}) > 1


def with_header(
    source: Source, grid: Any, named: set[str], lines: Sequence[str] = ()
) -> tuple[Source, Any]:
    """The rows of data in `grid`, under their headings. A cell that a short row lacks is None."""
    grid = grid[grid.notna().any(axis=1) if grid.shape[1] == 1 else grid.any(axis=1)]
    cells, count = grid.fillna(""), len(grid)
    at = _header_line(cells, named)
    header = grid.loc[at].dropna().tolist() if at else []
    first = (
        at + 1 if at else next((n for n in grid.index if not cells.at[n, 0].startswith(COMMENT)), 0)
    )
    # A class may be called "label", but a whole header again comes from joining two files.
    again = (cells == cells.loc[at]).all(axis=1) if len(header) > 1 else False
    grid = grid[(grid.index >= first) > again]
    if grid.empty:
        raise InputError(f"{source.path} holds no rows of data")
    width, cells = grid.notna().sum(axis=1).mode().max(), cells.loc[grid.index]
    if 0 < at <= len(lines) and width == len(header) + 1 and cells[width - 1].any():
        bare = source.separator == "\t" and plain(header[0]) not in ID_COLUMNS
        if lines[at - 1][0] == '"' or (bare and cells[0].str.isdecimal().all()):
            header = ["", *header]  # R's write.table has no heading for its row names
    names = header or [f"column{n + 1}" for n in range(width)]
    while not names[-1]:
        names.pop()
    _check_rows(source, cells, names, header)
    kept = [n for n, name in enumerate(names) if (at and name) or cells[n].any()]
    source.left_out["titles and repeated headers"] = count - len(grid) - bool(at)
    source = replace(source, headings=tuple(names), header=int(at))
    return source, grid[kept].set_axis([names[n] for n in kept], axis=1)


def _check_rows(source: Source, cells: Any, names: list[str], header: list[str]) -> None:
    headings = {"", *KNOWN_COLUMNS, *(name.lower() for name in header if not name.isdecimal())}
    suspects = cells
    for column in cells:
        suspects = suspects[suspects[column].str.lower().isin(headings)]
    for line, *row in suspects.itertuples():
        if len({*row} - {""}) > 1:
            raise InputError(
                f"{source.path}, line {line} looks like a header amid the rows; leave one header,"
                " at the top, and the columns in one order"
            )
    if (long := cells.iloc[:, len(names) :].any(axis=1)).any():
        raise InputError(
            f"{source.path}, line {long.idxmax()} has more than {len(names)} fields; give each"
            " column a heading, and put a value that holds the separator in quotes"
        )


def _header_line(cells: Any, named: set[str]) -> int:
    """The line of a row with two known names, else of a first row unlike the others, else 0."""
    rows = {line: tuple(row) for line, *row in cells.iloc[:HEAD].itertuples()}
    top = list(takewhile(lambda n: not any(map(is_image_name, rows[n])), rows))
    wide = any(sum(map(bool, row)) > 1 for row in rows.values())

    def recurs(line: int) -> bool:
        same = cells.loc[line + 1 :].to_numpy() == cells.loc[line].to_numpy()
        return same[~(same.all(1) & wide)][:, list(map(bool, rows[line]))].any()

    known = [n for n in top if is_header(rows[n], named)]
    # What stands above a header is a title, unless its cells come again as those of data do.
    if known and not any(recurs(n) for n in top if n < known[0] and any(rows[n][1:])):
        return known[0]
    for line in top:
        row, names = rows[line], set(map(plain, filter(None, rows[line])))
        if row[0].startswith(COMMENT) or (wide and row[0] and not any(row[1:])):
            continue  # a title
        if names & named or (names and not row[0]) or (names & {*LABEL_COLUMNS} and len(row) != 2):
            return line
        if top == [line] and len(rows) > 1 and row == tuple(map(str, range(len(row)))):
            return line  # as pandas heads columns that have no names
        number = any(re.fullmatch(r"[+-]?[\d.]+(e[+-]\d+)?", cell) for cell in row)
        return 0 if number or not names or recurs(line) else line
    return 0
