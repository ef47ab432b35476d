"""JSON is edited in place, so its numbers, escapes and layout stay as they were written."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .edits import Edits
from .text import Patch, line_starts

_BETWEEN = re.compile(r"[\s\ufeff,:]*")
_decode = json.JSONDecoder().raw_decode


class _Item(NamedTuple):
    start: int  # of its key, if it has one
    value: int
    end: int


def line_patches(text: str, edits: Edits) -> Iterator[Patch]:
    """Yield the patches for a file with one record a line."""
    starts = line_starts(text)
    for line in edits.dropped:
        yield starts[line], starts[line + 1], ""
    for line, label in edits.relabelled.items():
        value = _value(text, starts[label.place], edits.column)
        yield _assignment(text, starts[line], edits.column, value)


def document_patches(text: str, edits: Edits) -> Iterator[Patch]:
    """Yield the patches for an array of records, or for an object of columns."""
    import pandas as pd

    top, column = _items(text, 0), edits.column
    if text[_skip(text, 0)] == "[":
        yield from _removals(top, set(map(str, edits.dropped)))
        for row, label in edits.relabelled.items():
            value = _value(text, top[str(label.place)].value, column)
            yield _assignment(text, top[str(row)].value, column, value)
        return
    # A column is an array, or an object whose keys name the rows.
    keys = list(map(str, pd.DataFrame(json.loads(text.lstrip("\ufeff")), dtype=object).index))
    for name, item in top.items():
        cells = _items(text, item.value) if text[item.value] in "[{" else {}
        yield from _removals(cells, {keys[row] for row in edits.dropped})
        for row, label in edits.relabelled.items() if name == column else ():
            _, start, end = cells[keys[label.place]]
            cell = cells.get(keys[row])
            value = text[start:end]
            yield (cell.value, cell.end, value) if cell else _addition(item.value, keys[row], value)


def with_label(text: str, column: str, name: str, numbers: bool, add: bool) -> str:
    """Return one record with this label, which is written as a number if `numbers` allows it.

    A record that lacks the column gains it only with `add`.
    """
    if not add and column not in _items(text, 0):
        return text
    bare = numbers and re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?|True|False", name)
    start, end, new = _assignment(text, 0, column, name.lower() if bare else json.dumps(name))
    return text[:start] + new + text[end:]


def _skip(text: str, start: int) -> int:
    between = _BETWEEN.match(text, start)
    assert between
    return between.end()


def _items(text: str, start: int) -> dict[str, _Item]:
    """Return the items of the object or array at `start`, by their keys or positions."""
    opening = _skip(text, start)
    items, at = dict[str, _Item](), _skip(text, opening + 1)
    while text[at] not in "]}":
        key, after = _decode(text, at) if text[opening] == "{" else (str(len(items)), at)
        value = _skip(text, after)
        items[key] = _Item(at, value, _decode(text, value)[1])
        at = _skip(text, items[key].end)
    return items


def _value(text: str, record: int, key: str) -> str:
    _, start, end = _items(text, record)[key]
    return text[start:end]


def _assignment(text: str, record: int, key: str, value: str) -> Patch:
    items = _items(text, record)
    if key in items:
        return items[key].value, items[key].end, value
    start, end, new = _addition(_skip(text, record), key, value)
    return start, end, new if items else new.removesuffix(", ")


def _addition(opening: int, key: str, value: str) -> Patch:
    return opening + 1, opening + 1, f"{json.dumps(key)}: {value}, "


def _removals(items: dict[str, _Item], dropped: Collection[str]) -> Iterator[Patch]:
    """An item goes with the comma after it. After the last that stays, it takes the one before."""
    spans = list(items.values())
    last = max((n for n, key in enumerate(items) if key not in dropped), default=-1)
    for n, key in enumerate(items):
        if key in dropped and n < last:
            yield spans[n].start, spans[n + 1].start, ""
        elif key in dropped:
            yield spans[n - 1].end if n else spans[n].start, spans[n].end, ""
