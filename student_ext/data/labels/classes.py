"""Labels as users write them, numbers or names, turned into the names of classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from decimal import Decimal

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError

_INTEGER = re.compile(r"[+-]?[0-9]{1,99}")
# 3.0 and numpy.savetxt's 3.000e+00, but not 3.000, which is three thousand in much of Europe.
_FLOAT = re.compile(r"(?!.*\.\d{3}$)-?(0|[1-9]\d{0,29})([.,]0+|(\.\d+)?[eE]\+\d\d)")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,\s]\d{3})+")
_EMPTY = re.compile(r"|#N/A|#[A-Z/0]+[!?]")  # the last two are a spreadsheet's errors
_PERHAPS_EMPTY = {"NA", "N/A", "n/a", "nan", "NaN", "NULL", "null", "<NA>", "\\N"}
_ODD_AMONG_NUMBERS = {"None", "?", "-99", "-100", "-999"}
_ROUNDED = re.compile(r"\d[.,]\d{1,5}E\+[1-9]\d")  # Excel's form of a long number
_LIST = re.compile(r"""\[(['"\d].*)?\]|c?\(['"\d].*\)|\{['"\d].*\}""")


def ordered(names: Iterable[str]) -> list[str]:
    """By value if all are whole numbers, else alphabetically."""
    names = sorted(set(names))
    return sorted(names, key=int) if all(map(_INTEGER.fullmatch, names)) else names


def is_signs(names: Iterable[str]) -> bool:
    """Whether these are -1 and 1, with or without 0."""
    return {name.removeprefix("+") for name in names} - {"0"} == {"-1", "1"}


def gaps(names: Iterable[str]) -> set[str]:
    """Those of `names` that are no class unless the user says so."""
    whole = {name: _whole(name) for name in names}
    marks, rest = {*_PERHAPS_EMPTY}, {*whole.values()} - _PERHAPS_EMPTY - _ODD_AMONG_NUMBERS
    if all(map(_INTEGER.fullmatch, rest)):
        marks |= _ODD_AMONG_NUMBERS
    if "-2" not in rest and not is_signs(rest):  # else they may be a scale
        marks.add("-1")
    return {name for name in whole if whole[name] in marks}


def class_names(
    codes: np.ndarray, spellings: list[str], where: Callable[[int], str], unlabelled: str | None
) -> np.ndarray:
    """The class of each label `spellings[codes[i]]`, or "". `where(i)` places one in an error."""

    def refuse(name: str, problem: str) -> InputError:
        row = int(np.argmax(codes == typed.index(name)))
        return InputError(f"{where(row)}: the label {name!r} {problem}")

    typed = [unicodedata.normalize("NFC", text).strip() for text in spellings]
    whole = {name: _whole(name) for name in typed}
    names = {n for n in typed if unlabelled not in (n, whole[n]) and not _EMPTY.fullmatch(n)}
    names -= (missing := set() if unlabelled else gaps(names))
    numeric = all(_INTEGER.fullmatch(whole[name]) for name in names)
    unsure = _ODD_AMONG_NUMBERS if numeric else _PERHAPS_EMPTY
    if doubtful := {name for name in missing if whole[name] in unsure}:
        flags = f"--unlabelled {min(doubtful)!r} if so, or --unlabelled none if it is a class"
        raise refuse(min(doubtful), f"may mean that there is none: add {flags}")
    lists, among_numbers = all(map(_LIST.fullmatch, names)), any(map(_INTEGER.fullmatch, names))
    for name in sorted(names):
        parts = list(map(str.strip, re.split("[,;|]", name)))
        # "Home | Kitchen" beside "Home" is a path in a tree of classes, and names hold commas.
        tight = not re.search(r",|[;|] ", name) and names.intersection(parts[1:])
        joined = len(parts) > 1 and (tight or names.issuperset(parts))
        bracketed = lists or ("," in name and _LIST.fullmatch(name))
        if joined or bracketed or re.fullmatch(r"\d+( +[\d.]+)+", name):
            raise refuse(name, "is a list; give each sample one label")
        if "\n" in name:
            raise refuse(name, "holds a line break; is a quote left open?")
        if _THOUSANDS.fullmatch(name) and among_numbers:
            raise refuse(name, "may have a thousands separator; write it without")
        if _ROUNDED.fullmatch(name):
            raise refuse(name, "has lost digits in a spreadsheet; format the column as text")
        if not numeric and whole[name] != name and whole[name] in names:
            raise refuse(name, f"is spelled {whole[name]!r} elsewhere; correct or rename it")
    final = {name: whole[name] if numeric else name for name in names}
    return np.array([final.get(name, "") for name in typed], object)[codes]


def _whole(name: str) -> str:
    """3.0 as 3: a table's column of whole numbers turns to floats on its way through programs."""
    number = Decimal(name.replace(",", ".")) if _FLOAT.fullmatch(name) else None
    return str(int(number)) if number is not None and number == int(number) else name


def from_array(values: ArrayLike, source: str, unlabelled: str | None = None) -> np.ndarray:
    """The classes of numbers or names, shaped [N] or [N, 1], or of one-hot rows."""
    array = np.asarray(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and ((array == 1).sum(1) == 1).all() and (array != 0).sum() == len(array):
        array = array.argmax(1)
    if array.ndim != 1 or array.dtype.kind == "V":
        raise InputError(f"{source}: expected one label a row, got shape {array.shape}")
    if array.dtype.kind == "f" and (bad := np.isinf(array) | (array > np.floor(array))).any():
        row = bad.argmax()
        raise InputError(f"{source}, row {row}: the label {array[row]} is not a whole number")
    if array.dtype.kind == "O":
        array = np.array([_text(value, f"{source}, row {row}") for row, value in enumerate(array)])
    distinct, codes = np.unique(array, return_inverse=True)
    spellings = [_text(value, source) for value in distinct.tolist()]
    return class_names(codes, spellings, lambda row: f"{source}, row {row}", unlabelled)


def _text(value: object, where: str) -> str:
    if isinstance(value, str | bytes):
        return value if isinstance(value, str) else value.decode(errors="replace")
    if isinstance(value, Iterable):
        raise InputError(f"{where}: the label {value} is a list; give each sample one label")
    return "" if str(value) in ("None", "nan", "<NA>") else str(value)


def reject_slips(labels: np.ndarray, where: Callable[[int], str]) -> None:
    """Stop at a slip of the hand that would otherwise become a class of its own."""
    counts, commonest = Counter(filter(None, labels)), dict[str, str]()
    words = {name for name in counts if not _INTEGER.fullmatch(_whole(name))}
    lone_words = counts.total() > 2 * len(words) and all(counts[name] == 1 for name in words)
    for name, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".\0\u200b")
        twin = commonest.setdefault(folded, name)
        if lone_words and name in words:
            problem = "is not a whole number, as the other labels are"
        # "a" and "A" are two classes in character sets, and so are two spellings in wide use.
        elif twin != name and len(folded) > 1 and count <= max(1, counts[twin] / 10):
            problem = f"is spelled {twin!r} elsewhere"
        else:
            continue
        row = labels.tolist().index(name)
        raise InputError(f"{where(row)}: the label {name!r} {problem}; correct or rename it")
