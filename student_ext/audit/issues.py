"""The result of an audit is saved as a table, with a report beside it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from student_ext.data import InputError, Split, check_output, write_csv

from .findings import Findings
from .identity import fingerprints
from .page import Previews, write_report

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_COPIES = 100  # that one cell names, so that a spreadsheet can hold it


class LabelIssues(Findings):
    """These are an audit's findings, which can be saved."""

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
        return self._write(Path(path), Previews(image, text), (), overwrite)

    def save_with(
        self,
        samples: Split,
        tests: Mapping[str, Split],
        path: Path,
        source: Sequence[str],
        overwrite: bool,
    ) -> Path:
        """Save as `save` does, with the fingerprints of `samples`.

        The report shows them, and their copies in `tests`. `source` holds the arguments with which
        `clean` reads the same data.
        """
        issues = replace(self, fingerprints=fingerprints(samples))
        return issues._write(path, Previews.of(samples, tests), source, overwrite)

    def _write(
        self, path: Path, previews: Previews, source: Sequence[str], overwrite: bool
    ) -> Path:
        page = report_path(path)
        for target in (path, page):
            check_output(target, overwrite=overwrite)
        columns = self._columns(self.worst_first())
        # Excel reads UTF-8 only after this mark. Other readers dislike it, so ASCII goes without.
        plain = all(str(name).isascii() for name in chain(self.classes, self.ids))
        header = ["id" if plain else "\ufeffid", *list(columns)[1:]]
        write_csv(path, header, zip(*columns.values(), strict=True))
        write_report(self, page, path, previews, source)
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
            "test_copies": (self.test_copies, lambda ids: "; ".join((ids or [])[:_MOST_COPIES])),
            "position": (range(len(order)) if self.ids_repeat() else None, int),
            "fingerprint": (self.fingerprints, str),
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
