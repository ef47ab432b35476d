"""pyarrow reads Parquet files, and `datasets` reads the folders that its `save_to_disk` writes."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..files import contents, nearby
from ..split import Source
from .cache import cached

_BLOCK = 1 << 14  # bytes of pictures that are compressed together, and unpacked to read one


def read_saved(folder: Path) -> tuple[Source, Any]:
    from datasets import load_from_disk

    data = load_from_disk(str(folder.absolute())).data
    cells = {name: partial(_saved_cell, data, name) for name in _picture_columns(data.schema)}
    return _source(folder, "saved", cells), _as_text(data.table, data.schema)


def _saved_cell(data: Any, column: str, row: int) -> Any:
    return data.fast_slice(row, 1)[column][0]


def read_parquet(path: Path) -> tuple[Source, Any]:
    """A Parquet file has no quick way to one row, so its pictures are copied into the cache."""
    with pq.ParquetFile(path) as file:
        schema, cells = file.schema_arrow, {}
        for name in _picture_columns(schema):
            copy = cached(path, f"column{schema.names.index(name)}", partial(_copy, file, name))
            cells[name] = partial(_copied_cell, copy, copy.stat().st_mtime_ns)
        wanted = [f.name for f in schema if f.name not in cells and "list<" not in str(f.type)]
        source, frame = _source(path, "parquet", cells), _as_text(file.read(wanted), schema)
    folder = path.with_suffix("")
    if {"key", "status"} <= {*frame} and cells:  # img2dataset keeps a row for a failed download
        frame.loc[frame["status"] != "success", list(cells)] = ""
    elif "key" in frame and folder.is_dir():  # its default is a folder of KEY.jpg beside the table
        files = {name.rpartition(".")[0]: f"{folder.name}/{name}" for name in contents(folder)[1]}
        frame["image"] = [files.pop(key, "") for key in frame["key"]]
        source = replace(source, left_out={"pictures without a row": len(files)})
    return source, frame


def _copy(file: Any, column: str, sink: IO[bytes]) -> None:
    """Write the column in blocks of equally many rows, compressed as the Parquet file's are."""
    first = next(file.iter_batches(64, columns=[column]), None)
    rows = max(1, _BLOCK * len(first) // first.nbytes) if first else 1
    schema = pa.schema([file.schema_arrow.field(column)], {"rows": str(rows)})
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_file(sink, schema, options=options) as writer:
        for batch in file.iter_batches(64 * rows, columns=[column]):
            writer.write_table(pa.table(batch), rows)


@lru_cache(4096)
def _mapped(copy: Path, version: int) -> tuple[Any, int]:
    with pa.memory_map(os.fspath(copy)) as file:
        reader = pa.ipc.open_file(
            file.read_buffer(), options=pa.ipc.IpcReadOptions(use_threads=False)
        )
    return reader, int(reader.schema.metadata[b"rows"])


def _copied_cell(copy: Path, version: int, row: int) -> Any:
    reader, rows = _mapped(copy, version)
    return reader.get_batch(row // rows)[0][row % rows]


def _picture_columns(schema: Any) -> list[str]:
    return [f.name for f in schema if "binary" in str(f.type) and "list<" not in str(f.type)]


def _source(path: Path, format: str, cells: dict[str, Any]) -> Source:
    return Source(path, format, pictures={n: partial(_picture, path, c) for n, c in cells.items()})


def _picture(shard: Path, cell: Callable[[int], Any], row: int) -> bytes:
    """A cell holds a picture's bytes, or else the path of its file."""
    value = cell(row).as_py()
    if blob := value.get("bytes") if isinstance(value, dict) else value:
        return blob
    if not (name := value and value.get("path")):
        raise OSError("the row holds no picture")
    paths = [folder / name for folder in nearby(shard)]
    return next(filter(Path.is_file, paths), paths[0]).read_bytes()


def _as_text(table: Any, schema: Any) -> Any:
    """The columns as text, with the names that this very file gives to its class numbers."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    stand_ins = {f.name: "[]" for f in schema if "list<" in str(f.type) or "map<" in str(f.type)}
    stand_ins |= dict.fromkeys(_picture_columns(schema), "picture")
    table = table.select([name for name in table.column_names if name not in stand_ins]).flatten()
    cells = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        classes = features[name].get("names") if name in features else None
        if classes and len(set(classes)) == len(classes):
            column = pa.array(classes).take(pc.if_else(pc.less(column, 0), None, column))
        elif (
            not any(kind in str(column.type) for kind in ("int", "string"))
            or column.type.num_fields
        ):
            column = pa.array([None if c is None else str(c) for c in column.to_pylist()])
        cells[name] = pc.utf8_trim_whitespace(column.cast("string")).fill_null("").to_pandas()
    return pd.DataFrame(cells, range(len(table))).assign(**stand_ins)
