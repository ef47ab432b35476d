"""The result of an audit."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from student_ext.data.files import write_csv
from student_ext.data.strings import Strings

if TYPE_CHECKING:
    from PIL.Image import Image

COLUMNS = ("id", "is_label_issue", "label_quality", "given_label", "predicted_label")


@dataclass(frozen=True, eq=False)
class LabelIssues:
    """One entry a sample, in the order of the input. Labels are indices into `classes`."""

    ids: np.ndarray | Strings
    is_label_issue: np.ndarray
    label_quality: np.ndarray  # from 0 to 1; below 0.5 another class fits better
    given_label: np.ndarray
    predicted_label: np.ndarray
    classes: list[str]

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.given_label):
            raise ValueError(f"there are {len(self.ids)} ids for {len(self.given_label)} labels")

    def worst_first(self) -> np.ndarray:
        """The samples' positions by rising quality, which puts the flagged ones first."""
        return np.argsort(self.label_quality, kind="stable")

    def summary(self) -> str:
        flags = self.is_label_issue
        return f"{flags.sum():,} of {len(flags):,} labels ({flags.mean():.1%}) look wrong"

    def save(self, path: str | Path, image: Callable[[int], Image] | None = None) -> Path:
        """Write the table to `path` and the report beside it, and return the report's path.

        `image` gives the picture of the sample at a position.
        """
        from .report import write_report

        page = report_path(path)
        rows = (
            (
                str(self.ids[row]),
                bool(self.is_label_issue[row]),
                round(float(self.label_quality[row]), 6),
                self.classes[self.given_label[row]],
                self.classes[self.predicted_label[row]],
            )
            for row in map(int, self.worst_first())
        )
        write_csv(path, COLUMNS, rows)
        write_report(self, page, Path(path).name, image)
        return page


def report_path(table: str | Path) -> Path:
    table = Path(table)
    if table.is_dir() or table.suffix.lower() in (".html", ".xlsx", ".xls"):
        raise ValueError(f"{table}: name a .csv file; the report is written beside it")
    return table.with_suffix(".html")
