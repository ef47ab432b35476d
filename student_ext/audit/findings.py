"""Findings hold what an audit says of each sample. The table and the report are views of them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .identity import Fingerprints


@dataclass(frozen=True, eq=False)
class Findings:
    """Arrays have an entry for each sample, in input order. Labels index `classes`, or are -1.

    An audit during training judges the labels only, and leaves the other fields None.
    """

    ids: np.ndarray
    is_label_issue: np.ndarray
    label_quality: np.ndarray  # from 0 to 1; below 0.5 another class fits better; NaN for no label
    given_label: np.ndarray
    predicted_label: np.ndarray
    classes: list[str]
    near_duplicate_group: np.ndarray | None = None  # -1 for none; conflicting labels come first
    is_outlier_issue: np.ndarray | None = None
    outlier_score: np.ndarray | None = None  # from 0, like no class, to 1, typical
    is_unreadable: np.ndarray | None = None
    test_copies: np.ndarray | None = None  # None, or a list such as ["test:17"] of its copies
    fingerprints: Fingerprints | None = None  # None where the audit never saw the samples
    has_learnt: bool = True  # False if the model knew too little to flag any label

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.given_label):
            raise ValueError(f"there are {len(self.ids)} ids for {len(self.given_label)} labels")

    @property
    def is_near_duplicate_issue(self) -> np.ndarray | None:
        """This is true for every member of a group, as in cleanlab."""
        return None if self.near_duplicate_group is None else self.near_duplicate_group >= 0

    def worst_first(self) -> np.ndarray:
        """Return the samples' positions by rising quality, with the flagged labels first."""
        return np.lexsort((self.label_quality, ~self.is_label_issue))

    def summary(self) -> str:
        flagged, labelled = self.is_label_issue.sum(), (self.given_label >= 0).sum()
        lines = [
            f"{flagged:,} of {labelled:,} labels ({flagged / max(labelled, 1):.1%}) look wrong"
            if self.has_learnt
            else "The model has learnt too little to judge the labels, so none is flagged"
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
        if self.test_copies is not None and (copies := list(filter(None, self.test_copies))):
            lines.append(f"Test samples that copy a training sample: {sum(map(len, copies)):,}")
        return "\n".join(lines)

    def ids_repeat(self) -> bool:
        """Say whether two samples have the same id, so that a table needs their positions."""
        hashes = np.fromiter(map(hash, self.ids), np.int64, len(self.ids))
        return len(np.unique(hashes)) < len(hashes)
