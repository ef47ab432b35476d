"""The result of an audit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from student_ext.data import InputError, check_output, write_csv
from student_ext.data.strings import Strings

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, eq=False)
class LabelIssues:
    """One entry a sample, in the order of the input. Labels are indices into `classes`, or -1.

    An audit during training judges the labels only, and leaves the other fields None.
    """

    ids: np.ndarray | Strings
    is_label_issue: np.ndarray
    label_quality: np.ndarray  # from 0 to 1; below 0.5 another class fits better; NaN for no label
    given_label: np.ndarray
    predicted_label: np.ndarray
    classes: list[str]
    near_duplicate_group: np.ndarray | None = None  # -1 for none; conflicting labels come first
    is_outlier_issue: np.ndarray | None = None
    outlier_score: np.ndarray | None = None  # from 0, like no class, to 1, typical
    is_unreadable: np.ndarray | None = None

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.given_label):
            raise ValueError(f"there are {len(self.ids)} ids for {len(self.given_label)} labels")

    @property
    def is_near_duplicate_issue(self) -> np.ndarray | None:
        """True for every member of a group, as in cleanlab."""
        return None if self.near_duplicate_group is None else self.near_duplicate_group >= 0

    def worst_first(self) -> np.ndarray:
        """The samples' positions by rising quality, which puts the flagged labels first."""
        return np.argsort(self.label_quality, kind="stable")

    def summary(self) -> str:
        flagged, labelled = self.is_label_issue.sum(), (self.given_label >= 0).sum()
        lines = [
            f"{flagged:,} of {labelled:,} labels ({flagged / max(labelled, 1):.1%}) look wrong"
        ]
        counts = {
            "near-duplicates": self.is_near_duplicate_issue,
            "samples of no class": self.is_outlier_issue,
            "unreadable pictures": self.is_unreadable,
            "unlabelled samples with a suggestion": (self.given_label < 0)
            & (self.predicted_label >= 0),
        }
        for kind, flags in counts.items():
            if flags is not None and flags.any():
                lines.append(f"{kind.capitalize()}: {flags.sum():,}")
        return "\n".join(lines)

    def ids_repeat(self) -> bool:
        """Then only a sample's position tells it from its namesakes."""
        hashes = np.fromiter(map(hash, self.ids), np.int64, len(self.ids))
        return len(np.unique(hashes)) < len(hashes)

    def save(
        self,
        path: str | Path,
        image: Callable[[int], Image] | None = None,
        *,
        text: Callable[[int], str] | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write the table to `path` and the report beside it, and return the report's path.

        `image` or `text` gives the sample at a position.
        """
        from .report import write_report

        page = report_path(path)
        for target in (path, page):
            check_output(target, overwrite=overwrite)
        columns = self._columns(self.worst_first())
        write_csv(path, columns, zip(*columns.values(), strict=True))
        write_report(self, page, Path(path).name, image, text)
        return page

    def _columns(self, order: np.ndarray) -> dict[str, Iterator[Any]]:
        names = [*self.classes, ""]

        def score(value: float) -> float | str:
            return "" if math.isnan(value) else round(float(value), 6)

        columns: dict[str, tuple[Any, Callable]] = {
            "id": (self.ids, str),
            "is_label_issue": (self.is_label_issue, bool),
            "label_quality": (self.label_quality, score),
            "given_label": (self.given_label, names.__getitem__),
            "predicted_label": (self.predicted_label, names.__getitem__),
            "is_near_duplicate_issue": (self.is_near_duplicate_issue, bool),
            "near_duplicate_group": (self.near_duplicate_group, lambda n: "" if n < 0 else int(n)),
            "is_outlier_issue": (self.is_outlier_issue, bool),
            "outlier_score": (self.outlier_score, score),
            "is_unreadable": (self.is_unreadable, bool),
            "position": (range(len(order)) if self.ids_repeat() else None, int),
        }
        return {
            name: map(cell, map(values.__getitem__, map(int, order)))
            for name, (values, cell) in columns.items()
            if values is not None
        }


def report_path(table: str | Path) -> Path:
    table = Path(table)
    if table.is_dir() or table.suffix.lower() in (".html", ".xlsx", ".xls"):
        raise InputError(f"{table}: name a .csv file; the report is written beside it")
    return table.with_suffix(".html")
