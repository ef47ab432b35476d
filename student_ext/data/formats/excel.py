"""pandas reads the workbooks of Excel and LibreOffice."""

from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import InputError
from ..names import split_name
from ..split import Source
from .header import HEAD, is_header, with_header
from .text import as_text


def read_excel(path: Path, named: set[str]) -> list[tuple[Source, Any]]:
    """The sheets that are named as splits, or else the largest, with a known header if any has."""
    book = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="calamine")
    grids = {name: as_text(sheet) for name, sheet in book.items() if not sheet.empty}
    if not grids:
        raise InputError(f"{path} holds no rows of data")
    headed = [n for n in grids if any(is_header(row, named) for row in grids[n].values[:HEAD])]
    chosen = [name for name in headed or grids if split_name(name, within=True)]
    if len(chosen) < 2:
        chosen = [max(headed or grids, key=lambda name: len(grids[name]))]
    sheets = []
    for name in chosen:
        grid = grids.pop(name).rename(index=lambda row: row + 1, columns=int)
        grid[(grid == "").all(axis=1)] = None
        sheets.append(with_header(Source(path, "excel", sheet=name), grid, named))
    sheets[0][0].left_out.update({f"rows on the sheet {n!r}": len(grids[n]) for n in grids})
    return sheets
