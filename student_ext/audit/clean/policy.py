"""The audit's flags and people's decisions settle what becomes of each sample."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from student_ext.data import InputError

from .sheet import UNKNOWN
from .verdicts import DROP, Verdicts


@dataclass(frozen=True)
class Policy:
    """A policy says what is done about the flags on which nobody has decided."""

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


def decide(verdicts: Verdicts, policy: Policy) -> Outcome:
    """Apply the policy to the flags. A person's decision outranks any flag."""
    given, classes, flags = verdicts.samples.labels, verdicts.classes, verdicts.flags
    predicted, decided = verdicts.predicted, verdicts.decided
    labels, reasons = given.copy(), np.full(len(given), "", object)

    def change(rows: np.ndarray, to: np.ndarray | int, reason: str) -> None:
        labels[rows], reasons[rows] = np.broadcast_to(to, labels.shape)[rows], reason

    wanted = (given < 0) * policy.fill_unlabelled
    wanted |= flags["wrong label"] * (policy.wrong_labels == "relabel")
    if len(unknown := np.flatnonzero(wanted & (predicted == UNKNOWN) & ~decided)):
        name = verdicts.samples.ids[unknown[0]]
        raise InputError(f"the predicted_label of {name} is no class of the data: correct it")
    suggested = predicted >= 0
    if policy.fill_unlabelled:
        change((given < 0) & suggested, predicted, "unlabelled")
    if policy.wrong_labels != "keep":
        # A flag set by hand in a spreadsheet has no other class to go to.
        relabel = suggested & (predicted != given) & (policy.wrong_labels == "relabel")
        change(flags["wrong label"], np.where(relabel, predicted, DROP), "wrong label")
    if policy.outliers != "keep":
        change(flags["no class"], DROP, "no class")
    change(flags["unreadable"], DROP, "unreadable")
    change(decided, verdicts.decisions, "decision")
    if policy.duplicates != "keep":
        merit = np.where(decided, 2, verdicts.quality)
        spare = _spare_copies(verdicts.groups, merit, flags["near-duplicate"] & (labels != DROP))
        change(spare[~decided[spare]], DROP, "near-duplicate")

    spared: list[str] = []
    # Giving one class its samples back can empty another, to which they had moved.
    while not policy.allow_empty_classes and len(empty := np.setdiff1d(given[given >= 0], labels)):
        restored = np.isin(given, empty) & ~decided & ~flags["unreadable"]
        if len(lost := np.setdiff1d(empty, given[restored])):
            raise InputError(
                f"this would leave the class {classes[lost[0]]!r} empty: keep one of its samples,"
                " or add --allow-empty-classes"
            )
        change(restored, given, "")
        spared += [classes[label] for label in empty]
    return Outcome(labels, reasons, spared)


def _spare_copies(groups: np.ndarray, merit: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return the positions of all but the best member of each group, under the mask `among`."""
    rows = np.flatnonzero(among & (groups >= 0))
    rows = rows[np.lexsort((-merit[rows], groups[rows]))]  # NaN sorts last
    return rows[1:][groups[rows[1:]] == groups[rows[:-1]]]
