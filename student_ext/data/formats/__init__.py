"""These modules read one file each into a `Source` and a DataFrame of text, indexed by place."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..names import plain
from ..split import Source

TARS = (".tar", ".tar.gz", ".tgz")
SHARDS = (*TARS, ".parquet")
EXCEL = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
JSON = (".json", ".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", ".txt", *JSON, *EXCEL)


def read_file(
    path: Path, named: Iterable[str] = (), encoding: str | None = None
) -> list[tuple[Source, Any]]:
    """The file's one table, or a workbook's sheets. A row with a `named` column is a header."""
    from . import delimited, excel, tar, text

    name, named = path.name.lower(), set(map(plain, named))
    try:
        if name.endswith(TARS):
            return [tar.read_tar(path)]
        if name.endswith(EXCEL):
            return excel.read_excel(path, named)
        if name.endswith(".parquet") or path.is_dir():
            from . import arrow

            return [arrow.read_saved(path) if path.is_dir() else arrow.read_parquet(path)]
        content, encoding = text.read_text(path, encoding)
        if name.removesuffix(".gz").endswith(JSON) or re.match(r'[\s[]*\{\s*"', content):
            return [text.read_json(path, content, encoding)]
        return [delimited.read_delimited(path, content, encoding, named)]
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:  # each library has its own types
        cause = str(error).partition("\n")[0]
        raise InputError(f"cannot read {path}: {cause}") from error


def read_csv(path: str | Path, named: Iterable[str] = ()) -> Any:
    """A table as a DataFrame of text, indexed by line. Cells that a short row lacks are None."""
    return read_file(Path(path), named)[0][1]
