"""openpyxl edits a workbook, and keeps its other sheets, its cells' types and their styles."""

from __future__ import annotations

from itertools import pairwise
from pathlib import Path
from typing import Any

from student_ext.data import InputError, Source

from .edits import Edits

NOTE = "any formulas in the workbook have become their values, and charts are not copied"


def rewrite(sheets: list[Edits], target: Path) -> None:
    from openpyxl import load_workbook

    path = sheets[0].source.path
    if (suffix := path.suffix.lower()) not in (".xlsx", ".xlsm"):
        raise InputError(
            f"{path}: a {suffix} file cannot be written. Save it as .xlsx and clean that, with the"
            " same tables"
        )
    # A formula would point at other rows afterwards, and have no value until Excel opens it.
    book = load_workbook(path, data_only=True, keep_vba=suffix == ".xlsm", rich_text=True)

    def label_cell(source: Source, row: int) -> Any:
        return book[source.sheet].cell(row, 1 + source.headings.index(source.columns["label"]))

    # Every new label is read before any is written, as its example may change too.
    labels = [
        (label_cell(edits.source, row), example.value, example.data_type)
        for edits in sheets
        for row, label in edits.relabelled.items()
        for example in [label_cell(label.source, label.place)]
    ]
    for cell, value, kind in labels:
        cell.value, cell.data_type = value, kind  # text that starts with = stays text
    for edits in sheets:
        _delete(book[edits.source.sheet], sorted(map(int, edits.dropped)))
    book.save(target)


def _delete(sheet: Any, rows: list[int]) -> None:
    """Move each run of rows up once, where `delete_rows` would move them all for every row."""
    from openpyxl.worksheet.cell_range import CellRange

    height, width = sheet.max_row, sheet.max_column
    for gone, (row, following) in enumerate(pairwise([*rows, height + 1]), 1):
        if following > row + 1:
            sheet.move_range(CellRange(None, 1, row + 1, width, following - 1), rows=-gone)
    if rows:
        sheet.delete_rows(height - len(rows) + 1, len(rows))
    for cell in (cell for row in sheet for cell in row if cell.hyperlink):
        cell.hyperlink.ref = cell.coordinate
