"""An audit's table or a file of decisions is read here, even after a spreadsheet has saved it."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from student_ext.data import InputError, read_csv

from ..identity import written

UNKNOWN = -3  # in place of the index of a name; -1 is no label, and -2 drops a sample
FLAGS = {
    "is_label_issue": "wrong label",
    "is_outlier_issue": "no class",
    "is_unreadable": "unreadable",
    "is_near_duplicate_issue": "near-duplicate",
}
# Excel saves True and False in the language of its menus.
_TRUE = "true 1 yes wahr vrai verdadero verdadeiro vero waar sant sann sand tosi prawda pravda igaz"
_FALSE = "false 0 no falsch faux falso onwaar falskt usann falsk epätosi fałsz nepravda hamis"
_TRUTH = {
    **dict.fromkeys([*_TRUE.split(), "doğru", "истина", "істина", "αληθεσ", "adevărat"], True),
    **dict.fromkeys([*_FALSE.split(), "yanliş", "ложь", "хибність", "ψευδεσ", "fals", ""], False),
}


class Sheet:
    """A sheet has columns of text. A column that the file lacks reads as empty."""

    def __init__(self, path: Path) -> None:
        self.path, self.frame = path, read_csv(path, ["id", "action", *FLAGS]).fillna("")
        self.frame.columns = [re.sub(r"\W+", "_", name.lower()) for name in self.frame]
        if self.frame.columns.has_duplicates:
            raise InputError(f"{path} has two columns of one name")
        if "id" not in self or not any(name in self for name in ("action", *FLAGS)):
            raise InputError(
                f"{path} is neither an audit's table nor the report's decisions: it needs the"
                " columns id, and is_label_issue or action"
            )

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, column: str) -> bool:
        return column in self.frame

    def __getitem__(self, column: str) -> Any:
        return self.frame.reindex(columns=[column], fill_value="")[column].astype(object)

    def flags(self, column: str) -> np.ndarray:
        flags = self[column].str.casefold().map(_TRUTH)
        self.refuse(flags.isna(), column, "is neither True nor False")
        return flags.to_numpy(bool)

    def numbers(self, column: str) -> np.ndarray:
        import pandas as pd

        return pd.to_numeric(self[column].str.replace(",", "."), errors="coerce").to_numpy(float)

    def indices(self, column: str, names: Iterable[object]) -> np.ndarray:
        """Return where each cell first stands among `names`, -1 if it is empty, or UNKNOWN."""
        known: dict[str, int] = {"": -1}
        for index, name in enumerate(map(written, names)):
            known.setdefault(name, index)
        cells = self[column]
        if missing := set(cells) - known.keys():
            others: dict[str, int] = {}
            for name, index in known.items():
                for other in _respellings(name) & missing:
                    others[other] = UNKNOWN if other in others else index
            known |= others
        return np.fromiter((known.get(cell, UNKNOWN) for cell in cells), np.int64, len(cells))

    def where(self, row: int) -> str:
        return f"{self.path}, line {self.frame.index[row]}"

    def refuse(self, rows: Any, column: str, problem: str) -> None:
        """Stop at the first of the marked rows, if there is one."""
        if (marked := np.asarray(rows)).any():
            row = int(marked.argmax())
            raise InputError(
                f"{self.where(row)}: the {column} {self[column].iloc[row]!r} {problem}"
            )


def _respellings(name: str) -> set[str]:
    """Return what a spreadsheet may make of a name: 7 of 007, TRUE of true, or other accents."""
    found = {name.encode().decode("cp1252", "replace"), unicodedata.normalize("NFD", name)}
    if re.fullmatch(r"\d+(\.\d+)?", name):
        found.add(f"{float(name):.15g}")
    if name.lower() in ("true", "false"):
        found.add(name.upper())
    return found
