"""Labels as users write them, numbers or names, turned into class indices."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
from numpy.typing import ArrayLike

from .errors import InputError

# 3, 3.0 and numpy.savetxt's 3.000e+00, but not 3.000, which is three thousand in much of Europe.
_NUMBER = re.compile(r"(?!.*\.\d{3}$)[+-]?\d{1,30}(\.\d*([eE][+-]?\d\d?)?|[eE][+-]\d\d)?")
_MISSING = re.compile(r"|nan|[+-]?inf(inity)?|#?n/a|<na>|#[a-z/0]+[!?]", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Labels:
    """Sample i belongs to the class `classes[indices[i]]`."""

    indices: np.ndarray  # [N] int64
    classes: list[str]  # by value if all are whole numbers, else alphabetical

    def __len__(self) -> int:
        return len(self.indices)

    def within(self, classes: Sequence[str], source: object) -> np.ndarray:
        """These labels as indices into the training set's `classes`."""
        position = {name: index for index, name in enumerate(classes)}
        if unknown := [name for name in self.classes if name not in position]:
            raise InputError(f"{source}: the training data has no class {unknown[0]!r}")
        return np.array([position[name] for name in self.classes], np.int64)[self.indices]


def encode(codes: np.ndarray, spellings: Sequence[str], where: Callable[[int], str]) -> Labels:
    """Labels for samples written as `spellings[codes[i]]`; `where(i)` places one in an error."""
    names = [unicodedata.normalize("NFC", text).strip() for text in spellings]
    if missing := [code for code, name in enumerate(names) if is_missing(name)]:
        row = int(np.isin(codes, missing).argmax())
        raise InputError(f"{where(row)}: the label is missing (found {names[codes[row]]!r})")
    numbers = [whole_number(name) for name in names]
    if None in numbers:
        classes = sorted(set(names))
    else:
        names = [str(number) for number in numbers]
        classes = sorted(set(names), key=int)
    return Labels(Labels(codes, names).within(classes, ""), classes)


def from_array(values: ArrayLike, source: str) -> Labels:
    """Labels from numbers or names, shaped [N] or [N, 1], or from one-hot rows."""
    array = np.asarray(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and ((array == 1).sum(1) == 1).all() and (array != 0).sum() == len(array):
        array = array.argmax(1)
    if array.ndim != 1:
        raise InputError(f"{source}: expected one label a row, got shape {array.shape}")
    if array.dtype.kind == "f" and (fraction := np.abs(array - array.round()) > 0).any():
        row = fraction.argmax()
        raise InputError(f"{source}, row {row}: the label {array[row]} is not a whole number")
    if array.dtype.kind == "O":
        array = np.array(["" if value is None else str(value) for value in array])
    distinct, codes = np.unique(array, return_inverse=True)
    spellings = [v.decode() if isinstance(v, bytes) else str(v) for v in distinct.tolist()]
    return encode(codes, spellings, lambda row: f"{source}, row {row}")


def is_missing(text: str) -> bool:
    return bool(_MISSING.fullmatch(text))


def whole_number(text: str) -> int | None:
    if not _NUMBER.fullmatch(text):
        return None
    number = Decimal(text)
    return int(number) if number == int(number) else None


def reject_slips(labels: Labels, where: Callable[[int], str]) -> None:
    """Stop at a slip of the hand that would otherwise become a class of its own."""
    counts = np.bincount(labels.indices, minlength=len(labels.classes))
    numeric = np.array([whole_number(name) is not None for name in labels.classes])
    lone_text = counts[numeric].sum() > counts[~numeric].sum() and (counts[~numeric] == 1).all()
    commonest: dict[str, int] = {}
    for index in np.argsort(-counts, kind="stable").tolist():
        name = labels.classes[index]
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".\0")
        twin = commonest.setdefault(folded, index)
        if lone_text and not numeric[index]:
            problem = "is not a whole number, as the other labels are"
        # "a" and "A" are two classes in character sets, and so are two spellings in wide use.
        elif twin != index and len(folded) > 1 and counts[index] <= max(1, counts[twin] / 10):
            problem = f"is spelled {labels.classes[twin]!r} elsewhere"
        else:
            continue
        row = int((labels.indices == index).argmax())
        raise InputError(f"{where(row)}: the label {name!r} {problem}; correct or rename it")
