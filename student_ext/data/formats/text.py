"""Text files are decoded here, and JSON is read into cells."""

import codecs
import gzip
import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import InputError
from ..split import Source

# Unicode, and the code pages in which Windows saves text.
_ENCODINGS = ["utf_16", "utf_32", "gb18030", "cp874", "cp932", "cp949", "cp950"]
_ENCODINGS += [f"cp{number}" for number in range(1250, 1258)]
_LEAD = 0.02  # in confidence, for the commonest code page, where a few words fit several
# The first line is a whole object, and either more follows or its first value is no column.
_JSON_LINES = re.compile(r'\s*\{(.*\}\s*\n\s*\S|\s*"[^"]*"\s*:\s*[^\s[{].*\}\s*\Z)')


def read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    """The file's text with Unix line ends, and the name of its encoding."""
    blob = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    try:
        encoding = codecs.lookup(encoding or _encoding(blob)).name
        text = blob.decode(encoding)
    except UnicodeDecodeError as error:
        line = blob.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line} is not {encoding} text: give --encoding") from None
    # Files that were joined have a byte-order mark each, and pandas would end a cell at a NUL.
    text = text.replace("\ufeff", "").replace("\0", "")
    return text.replace("\r\n", "\n").replace("\r", "\n"), encoding


def _encoding(blob: bytes) -> str:
    # UTF-8 with a few damaged bytes must be refused, as any other encoding would garble the rest.
    text = blob.decode(errors="ignore")
    if len(blob) - len(text.encode()) <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"
    import chardet  # most tables are UTF-8, and need not wait for it

    if not blob.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        # Lines of plain ASCII would drown out the few that tell the code pages apart.
        blob = b"\n".join(line for line in blob.split(b"\n") if not line.isascii())
    guesses = chardet.detect_all(blob, ignore_threshold=True, include_encodings=_ENCODINGS)
    best = max(guesses, key=lambda g: g["confidence"] + _LEAD * (g["encoding"] == "Windows-1252"))
    return best["encoding"] or "utf-8"


def read_json(path: Path, text: str, encoding: str) -> tuple[Source, Any]:
    """One record a line, an array of records, or an object of columns."""
    if not _JSON_LINES.match(text):
        frame = pd.DataFrame(json.loads(text), dtype=object).reset_index(drop=True)
        return Source(path, "json", encoding=encoding), as_text(frame)
    records: dict[int, dict] = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records |= {number: {**json.loads(line)}} if line.strip() else {}
        except (ValueError, TypeError):
            raise InputError(f"{path}, line {number}: expected one JSON object a line") from None
    frame = pd.DataFrame(list(records.values()), list(records), dtype=object)
    return Source(path, "jsonl", encoding=encoding), as_text(frame)


def as_text(frame: Any) -> Any:
    cells = frame.astype(object).where(frame.notna(), "")
    # JSON can hold half an emoji, which is no text.
    cells = cells.map(lambda cell: str(cell).strip().encode(errors="replace").decode())
    return cells.astype(object).rename(columns=str)
