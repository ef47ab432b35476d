"""Text tables are edited in place, so every character outside a changed row or label stays."""

from __future__ import annotations

import codecs
import gzip
import re
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from student_ext.data import Source

from .edits import Edits

Span = tuple[int, int]  # the start and the end of a piece of text
Patch = tuple[int, int, str]  # a span, and what takes its place
_LINE_END = re.compile(r"\r\n?|\n|\Z")


def rewrite(edits: Edits, patches: Callable[[str, Edits], Iterable[Patch]], target: Path) -> None:
    """Write the source with these patches, in its own encoding and compression."""
    path, encoding = edits.source.path, edits.source.encoding.removesuffix("-sig")
    packed = path.suffix.lower() == ".gz"
    blob = gzip.decompress(path.read_bytes()) if packed else path.read_bytes()
    if encoding in ("utf-16", "utf-32"):  # these codecs would write this machine's byte order
        encoding += "-be" if blob.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)) else "-le"
    text = blob.decode(encoding)
    blob = patched(text, patches(text, edits)).encode(encoding)
    target.write_bytes(gzip.compress(blob, 6, mtime=0) if packed else blob)


def patched(text: str, patches: Iterable[Patch]) -> str:
    pieces, done = [], 0
    for start, end, new in sorted(patches):
        pieces += [text[done:start], new]
        done = end
    return "".join([*pieces, text[done:]])


def line_starts(text: str) -> list[int]:
    """Return where each line starts, by its number from 1. A byte-order mark is in no line."""
    return [0, int(text.startswith("\ufeff")), *(end.end() for end in _LINE_END.finditer(text))]


def table_patches(text: str, edits: Edits) -> Iterator[Patch]:
    """Yield the patches for a table of separated cells, or of `PATH LABEL [SPLIT]` lines."""
    source, starts = edits.source, line_starts(text)
    fields = partial(_listed if source.format == "listed" else _separated, text, source)
    column = source.headings.index(edits.column)
    for line in edits.dropped:
        last = fields(starts[line])[-1][1]  # a quoted cell may go on over several lines
        yield starts[line], starts[bisect(starts, last, hi=len(starts) - 1)], ""
    for line, label in edits.relabelled.items():
        start, end = fields(starts[label.place])[column]
        yield *fields(starts[line])[column], text[start:end]


def _separated(text: str, source: Source, start: int) -> list[Span]:
    """Return the span of each cell, with its quotes, in the row that begins at `start`."""
    mark = re.escape(source.separator)
    quoted = rf'"(?:[^"]++|"")*+"(?={mark}| *+(?:[\r\n]|\Z))|' if source.quoted else ""
    cell = re.compile(rf"[ \ufeff]*({quoted}[^{mark}\r\n]*)({mark})?")
    spans = []
    for found in cell.finditer(text, start):
        spans.append(found.span(1))
        if not found[2]:
            break
    return spans


def _listed(text: str, source: Source, start: int) -> list[Span]:
    """Return the spans of a line's path, label and split. The first two may hold spaces."""
    from student_ext.data.formats.delimited import listed_cells

    end = _LINE_END.search(text, start)
    assert end
    spans = []
    for cell in listed_cells(text[start : end.start()].strip(), len(source.headings) > 2):
        start = text.index(cell, start)
        spans.append((start, start := start + len(cell)))
    return spans
