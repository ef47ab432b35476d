"""What is to become of each sample, from an audit's table and from a person's decisions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from student_ext.data import InputError, Split, read_csv

DROP = -2  # in place of a label; -1 is none
_REPEATED = -1  # in place of a position
_FLAGS = {
    "is_label_issue": "wrong label",
    "is_outlier_issue": "no class",
    "is_unreadable": "unreadable",
    "is_near_duplicate_issue": "near-duplicate",
}
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "": False}


@dataclass(frozen=True)
class Policy:
    """What is done about the flags on which nobody has decided."""

    wrong_labels: str = "drop"  # or "relabel" or "keep"
    duplicates: str = "drop"  # or "keep"
    outliers: str = "drop"  # or "keep"
    fill_unlabelled: bool = False
    allow_empty_classes: bool = False


@dataclass(frozen=True)
class Outcome:
    labels: np.ndarray  # [N], each a label, -1 or DROP
    reasons: np.ndarray  # [N] str, for those that change
    spared: list[str]  # classes that the flags would have emptied


def written(name: object) -> str:
    """A name as it comes back from a table. File names need not be valid UTF-8."""
    return str(name).encode(errors="backslashreplace").decode().strip()


def spare_copies(groups: np.ndarray, merit: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The positions of all but the best member of each group, under the mask `among`."""
    rows = np.flatnonzero(among & (groups >= 0))
    rows = rows[np.lexsort((-merit[rows], groups[rows]))]  # NaN sorts last
    return rows[1:][groups[rows[1:]] == groups[rows[:-1]]]


def decide(samples: Split, classes: list[str], tables: Sequence[Path], policy: Policy) -> Outcome:
    """A person's decision outranks any flag, and a later table an earlier one."""
    given, sheet = samples.labels, _Sheet(samples, classes)
    for table in tables:
        sheet.read(table)
    labels, reasons = given.copy(), np.full(len(given), "", object)

    def change(rows: np.ndarray, to: np.ndarray | int, reason: str) -> None:
        labels[rows], reasons[rows] = np.broadcast_to(to, labels.shape)[rows], reason

    suggested = sheet.predicted >= 0
    if policy.fill_unlabelled:
        change((given < 0) & suggested, sheet.predicted, "unlabelled")
    if policy.wrong_labels != "keep":
        # A flag set by hand in a spreadsheet has no other class to go to.
        relabel = suggested & (sheet.predicted != given) & (policy.wrong_labels == "relabel")
        change(sheet.flags["wrong label"], np.where(relabel, sheet.predicted, DROP), "wrong label")
    if policy.outliers != "keep":
        change(sheet.flags["no class"], DROP, "no class")
    change(sheet.flags["unreadable"], DROP, "unreadable")
    change(sheet.decided, sheet.decisions, "decision")
    if policy.duplicates != "keep":
        merit = np.where(sheet.decided, 2, sheet.quality)
        spare = spare_copies(sheet.groups, merit, sheet.flags["near-duplicate"] & (labels != DROP))
        change(spare[~sheet.decided[spare]], DROP, "near-duplicate")

    spared: list[str] = []
    # Giving one class its samples back can empty another, to which they had moved.
    while not policy.allow_empty_classes and len(empty := np.setdiff1d(given[given >= 0], labels)):
        restored = np.isin(given, empty) & ~sheet.decided & ~sheet.flags["unreadable"]
        if len(lost := np.setdiff1d(empty, given[restored])):
            raise InputError(
                f"this would leave the class {classes[lost[0]]!r} empty: keep one of its samples,"
                " or add --allow-empty-classes"
            )
        change(restored, given, "")
        spared += [classes[label] for label in empty]
    return Outcome(labels, reasons, spared)


class _Sheet:
    """What the tables say about each sample, checked against the data."""

    def __init__(self, samples: Split, classes: list[str]) -> None:
        count, self.samples, self.classes = len(samples), samples, classes
        self.flags = {reason: np.zeros(count, bool) for reason in _FLAGS.values()}
        self.predicted, self.groups, self.decisions = np.full((3, count), -1)
        self.quality, self.decided = np.full(count, np.nan), np.zeros(count, bool)
        self._labels = {written(name): label for label, name in enumerate(classes)} | {"": -1}
        self._positions: dict[str, int] = {}
        for position, name in enumerate(map(written, samples.ids)):
            self._positions[name] = _REPEATED if name in self._positions else position

    def read(self, path: Path) -> None:
        import pandas as pd

        table = _Table(path)
        if "id" not in table or not any(name in table for name in ("action", *_FLAGS)):
            raise InputError(
                f"{path} is neither an audit's table nor the report's decisions: it needs the"
                " columns id, and is_label_issue or action"
            )
        rows = self._rows(table)
        if "given_label" in table:
            given = self._label(table, "given_label")
            table.refuse(given != self.samples.labels[rows], "given_label", _CHANGED)
        for column, reason in _FLAGS.items():
            if column in table:
                flags = table[column].str.lower().map(_TRUTH)
                table.refuse(flags.isna(), column, "is neither True nor False")
                self.flags[reason][rows] = flags
        if "predicted_label" in table:
            self.predicted[rows] = self._label(table, "predicted_label")
        if "label_quality" in table:
            quality = table["label_quality"].str.replace(",", ".")
            self.quality[rows] = pd.to_numeric(quality, errors="coerce")
        if "near_duplicate_group" in table:
            names = table["near_duplicate_group"]
            self.groups[rows] = np.where(
                names == "", -1, names.factorize()[0] + self.groups.max() + 1
            )
        if "action" in table:
            self._read_actions(table, rows)

    def _rows(self, table: _Table) -> np.ndarray:
        found = table["id"].map(self._positions.get)
        table.refuse(
            found.isna(), "id", "is not in the training data; is this table for other data?"
        )
        rows = found.to_numpy(np.int64, copy=True)
        for n in np.flatnonzero(rows == _REPEATED):
            name, position = table["id"].iloc[n], table["position"].iloc[n]
            known = position.isdecimal() and int(position) < len(self.samples)
            if not known or written(self.samples.ids[int(position)]) != name:
                table.refuse(np.arange(len(rows)) == n, "id", "names several samples; audit again")
            rows[n] = int(position)
        first = np.unique(rows, return_index=True)[1]
        table.refuse(~np.isin(np.arange(len(rows)), first), "id", "is in the table twice")
        return rows

    def _label(self, table: _Table, column: str) -> np.ndarray:
        labels = table[column].map(self._labels.get)
        table.refuse(labels.isna(), column, "is no class of the data")
        return labels.to_numpy(np.int64)

    def _read_actions(self, table: _Table, rows: np.ndarray) -> None:
        actions, new = table["action"].str.lower(), self._label(table, "new_label")
        known = actions.isin(["", "keep", "relabel", "drop"])
        table.refuse(~known, "action", "is none of keep, relabel and drop")
        relabel = actions == "relabel"
        table.refuse(relabel != (new >= 0), "action", "does not fit: only relabel has a new_label")
        labels = np.select([relabel, actions == "drop"], [new, DROP], self.samples.labels[rows])
        made = (actions != "").to_numpy()
        self.decisions[rows[made]], self.decided[rows[made]] = labels[made], True


_CHANGED = "is not that sample's label now; the data has changed, so audit it again"


class _Table:
    """Columns of text. One that the file lacks reads as empty."""

    def __init__(self, path: Path) -> None:
        self.path, self.frame = path, read_csv(path, ["id", "action", *_FLAGS]).fillna("")
        if self.frame.columns.has_duplicates:
            raise InputError(f"{path} has two columns of one name")

    def __contains__(self, column: str) -> bool:
        return column in self.frame

    def __getitem__(self, column: str) -> Any:
        return self.frame.reindex(columns=[column], fill_value="")[column].astype(object)

    def refuse(self, rows: Any, column: str, problem: str) -> None:
        if (marked := np.asarray(rows)).any():
            line = self.frame.index[marked.argmax()]
            raise InputError(
                f"{self.path}, line {line}: the {column} {self[column][line]!r} {problem}"
            )
