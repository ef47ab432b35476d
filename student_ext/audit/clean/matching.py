"""Each row of a table is matched to its sample. The page's `identity.js` has the same rules."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from student_ext.data import InputError, Split

from ..identity import PATTERN, Fingerprints, fingerprints, is_numbered, written
from .sheet import UNKNOWN, Sheet

NONE = -1  # in place of a sample's position
_NO_CLASS = "is no class of the data; if the class was renamed, rename it in the table too"
_STALE = "the rows may have moved, so audit the data again, or add --trust-ids if they have not"


class Matcher:
    """A matcher finds samples by their fingerprints, or by their ids where a table has none."""

    def __init__(self, samples: Split, classes: list[str], source: Path, trust_ids: bool) -> None:
        self.samples, self.classes, self.source = samples, classes, source
        self.numbered = is_numbered(samples)
        self._ids_suffice = trust_ids or not self.numbered
        self._unproven: Sheet | None = None
        self._proven = False

    @cached_property
    def _prints(self) -> Fingerprints:
        return fingerprints(self.samples)

    def positions(self, sheet: Sheet) -> np.ndarray:
        """Return the position of each row's sample, or NONE if it is gone or has changed."""
        named = sheet.indices("id", self.samples.ids)
        cells = sheet["fingerprint"]
        parts = cells.str.extract(f"^{PATTERN}$")
        sheet.refuse(parts[0].isna() & (cells != ""), "fingerprint", "is damaged")
        # An audit of embeddings knows nothing of the pictures or texts that they were made from.
        usable = parts[0].notna().to_numpy(copy=True)
        found = np.full(len(sheet), NONE)
        if usable.any():
            if "given_label" not in sheet:
                raise InputError(f"{sheet.path} has fingerprints, so it needs its given_label too")
            usable &= (parts[0] == self._prints.letter).to_numpy()
            found = self._by_content(sheet, named, parts.fillna({1: "0", 2: "0", 3: "1"}))
        if not usable.all():
            found = np.where(usable, found, self._by_id(sheet, named, ~usable))
        if (found == NONE).all():
            raise InputError(
                f"{sheet.path} is about other data: no row of it matches a sample of {self.source}"
                " in content and label. Give the data and the options that the audit was given"
            )
        return found

    def check_row_numbers(self) -> None:
        """Refuse row numbers without fingerprints, unless something shows that no row has moved."""
        if self._unproven and not self._proven:
            raise InputError(
                f"{self._unproven.path} knows its samples only by their row numbers, and"
                f" {self.source} was written later: {_STALE}"
            )

    def _by_content(self, sheet: Sheet, named: np.ndarray, parts: Any) -> np.ndarray:
        import pandas as pd

        prints, labels = self._prints, self.samples.labels
        given, new = (sheet.indices(name, self.classes) for name in ("given_label", "new_label"))
        hashes = np.frombuffer(bytes.fromhex("".join(parts[1].str.zfill(16))), ">u8").astype("u8")
        copy, copies = (parts[n].to_numpy(np.int64) for n in (2, 3))
        ours, theirs = (0 * labels, 0 * named) if self.numbered else (self._first_namesake(), named)
        known = pd.MultiIndex.from_arrays([prints.hashes, labels, ours, prints.copy])
        found = known.get_indexer(pd.MultiIndex.from_arrays([hashes, given, theirs, copy.clip(1)]))
        # If a copy has gone since, this one may be the last.
        found[prints.copies[found] < copies] = NONE

        # Content that only one sample has is enough: it may be renamed, or relabelled as decided.
        alone = np.flatnonzero(~prints.shared)
        only = np.append(alone, NONE)[pd.Index(prints.hashes[alone]).get_indexer(hashes)]
        fits = (labels[only] == given) | ((labels[only] == new) & (new >= 0))
        found = np.where((found == NONE) & (copy == 0) & fits, only, found)
        # To skip a garbled "keep" would leave its sample to the flags.
        garbled = (found == NONE) & (given == UNKNOWN) & np.isin(hashes, prints.hashes)
        sheet.refuse(garbled, "given_label", _NO_CLASS)
        return found

    def _by_id(self, sheet: Sheet, named: np.ndarray, among: np.ndarray) -> np.ndarray:
        labels, first = self.samples.labels, self._first_namesake()
        found = np.where(named >= 0, named, NONE)
        repeated = among & (found != NONE) & (np.bincount(first, minlength=len(first))[found] > 1)
        stated = np.nan_to_num(sheet.numbers("position"), nan=NONE).clip(NONE, len(first))
        stated = stated.astype(np.int64)
        unclear = repeated & (np.append(first, UNKNOWN)[stated] != found)
        sheet.refuse(unclear, "id", "names several samples; audit again")
        found[repeated] = stated[repeated]
        if self.numbered:
            sheet.refuse(among & (found == NONE), "id", "is no row of the data, which has changed")
        if "given_label" in sheet:
            given = sheet.indices("given_label", self.classes)
            sheet.refuse(among & (found != NONE) & (given == UNKNOWN), "given_label", _NO_CLASS)
            changed = among & (given != labels[found])
            found[changed] = NONE
            if not self._ids_suffice:
                sheet.refuse(changed, "given_label", f"is not that row's label now: {_STALE}")
                self._proven |= bool(np.isin(np.flatnonzero(labels >= 0), found).all())
                if self.source.stat().st_mtime_ns >= sheet.path.stat().st_mtime_ns:
                    self._unproven = sheet
        return found

    def _first_namesake(self) -> np.ndarray:
        """Return the position of the first sample that has each sample's id."""
        first: dict[str, int] = {}
        names = enumerate(map(written, self.samples.ids))
        return np.array([first.setdefault(name, position) for position, name in names])
