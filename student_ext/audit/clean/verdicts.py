"""This module gathers what the audit's tables and people's decisions say about each sample."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from student_ext.data import InputError, UnreadableImage

from .matching import NONE, Matcher
from .sheet import FLAGS, UNKNOWN, Sheet

DROP = -2  # in place of a label; -1 is none
_NAMED = 10  # conflicts in a message


class Verdicts:
    """Each sample has flags and perhaps a decision. A later table's flags replace earlier ones."""

    def __init__(self, tables: Sequence[Path], matcher: Matcher) -> None:
        self.samples, self.classes = matcher.samples, matcher.classes
        count = len(self.samples)
        self.flags = {reason: np.zeros(count, bool) for reason in FLAGS.values()}
        self.predicted, self.groups, self.decisions = np.full((3, count), -1)
        self.quality, self.decided = np.full(count, np.nan), np.zeros(count, bool)
        self.skipped: list[tuple[str, str]] = []  # the id and the label of verdicts without sample
        self._places = np.empty(count, object)  # where each decision was read
        self._conflicts: list[str] = []
        for sheet in map(Sheet, tables):
            rows = matcher.positions(sheet)
            asks = self._read_flags(sheet, rows) | self._read_decisions(sheet, rows)
            lost = asks & (rows == NONE)
            self.skipped += zip(sheet["id"][lost], sheet["given_label"][lost], strict=True)
        matcher.check_row_numbers()
        self._refuse_conflicts()
        self._forgive_readable()

    def _read_flags(self, sheet: Sheet, rows: np.ndarray) -> np.ndarray:
        """Return the rows of the sheet that have a flag."""
        found, flagged = rows != NONE, np.zeros(len(sheet), bool)
        for column in filter(sheet.__contains__, FLAGS):
            flagged |= (flags := sheet.flags(column))
            self.flags[FLAGS[column]][rows[found]] = flags[found]
        if "predicted_label" in sheet:
            predicted = sheet.indices("predicted_label", self.classes)
            self.predicted[rows[found]] = predicted[found]
        if "label_quality" in sheet:
            self.quality[rows[found]] = sheet.numbers("label_quality")[found]
        if "near_duplicate_group" in sheet:
            names = sheet["near_duplicate_group"]
            groups = np.where(names == "", -1, names.factorize()[0] + self.groups.max() + 1)
            self.groups[rows[found]] = groups[found]
        return flagged

    def _read_decisions(self, sheet: Sheet, rows: np.ndarray) -> np.ndarray:
        """Return the rows of the sheet that hold a decision."""
        actions, new = sheet["action"].str.lower(), sheet.indices("new_label", self.classes)
        known = actions.isin(["", "keep", "relabel", "drop"])
        sheet.refuse(~known, "action", "is none of keep, relabel and drop")
        relabel, made = actions == "relabel", (actions != "").to_numpy()
        sheet.refuse(relabel != (new != -1), "action", "does not fit: only relabel has a new_label")
        sheet.refuse((new == UNKNOWN) & (rows != NONE), "new_label", "is no class of the data")
        labels = np.select([relabel, actions == "drop"], [new, DROP], self.samples.labels[rows])
        for n in np.flatnonzero(made & (rows != NONE)).tolist():
            row, label = rows[n], labels[n]
            place = f"{self._words(row, label)} in {sheet.where(n)}"
            if self.decided[row] and self.decisions[row] != label:
                self._conflicts.append(f"{self.samples.ids[row]}: {self._places[row]}; {place}")
            self.decided[row], self.decisions[row], self._places[row] = True, label, place
        return made

    def _words(self, row: int, label: int) -> str:
        if label == self.samples.labels[row]:
            return "keep"
        return "drop" if label == DROP else f"relabel to {self.classes[label]!r}"

    def _refuse_conflicts(self) -> None:
        if conflicts := self._conflicts:
            advice = (
                f"the decisions conflict on {len(conflicts):,} of the samples. Load the files in"
                " the report, choose under Conflicts, and save:"
            )
            more = ["..."] * (len(conflicts) > _NAMED)
            raise InputError("\n  ".join([advice, *conflicts[:_NAMED], *more]))

    def _forgive_readable(self) -> None:
        """A picture that was broken at the audit may have been fetched again."""
        unreadable = self.flags["unreadable"]
        for row in np.flatnonzero(unreadable).tolist() if self.samples.has_images else ():
            try:
                self.samples.image(row)
            except UnreadableImage:
                continue
            unreadable[row] = False
