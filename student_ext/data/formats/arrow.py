"""pyarrow reads Parquet files, and `datasets` reads the folders that its `save_to_disk` writes."""

import json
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
    return _as_text(Source(folder, "saved"), data.schema, data.table.select, cells)


def _saved_cell(data: Any, column: str, row: int) -> Any:
    return data.fast_slice(row, 1)[column][0]


def read_parquet(path: Path) -> tuple[Source, Any]:
    """A Parquet file has no quick way to one row, so its pictures are copied into the cache."""
    with pq.ParquetFile(path) as file:
        schema, cells = file.schema_arrow, {}
        for name in _picture_columns(schema):
            copy = cached(path, str(schema.names.index(name)), partial(_copy, path, file, name))
            cells[name] = partial(_copied_cell, copy, copy.stat().st_mtime_ns)
        source, frame = _as_text(Source(path, "parquet"), schema, file.read, cells)
    folder = path.with_suffix("")
    if {"key", "status", "url"} <= {*frame} and cells:  # img2dataset keeps its failed downloads
        frame.loc[frame["status"] != "success", list(cells)] = ""
    elif "key" in frame and folder.name.isdecimal() and folder.is_dir():  # or writes KEY.jpg there
        files = {name.rpartition(".")[0]: f"{folder.name}/{name}" for name in contents(folder)[1]}
        frame["image"] = [files.pop(key, "") for key in frame["key"]]
        source.left_out["pictures without a row"] = len(files)
    return source, frame


def _copy(path: Path, file: Any, column: str, sink: IO[bytes]) -> None:
    """Write the column in blocks of equally many rows, compressed if the Parquet file gains so."""
    first = next(file.iter_batches(64, columns=[column]), None)
    size = first.nbytes / len(first) if first else 1  # of a row
    packed = path.stat().st_size < 0.9 * size * file.metadata.num_rows
    rows = int(_BLOCK // size) + 1 if packed else 256
    schema = pa.schema([file.schema_arrow.field(column)], {"rows": str(rows)})
    options = pa.ipc.IpcWriteOptions(compression="lz4" if packed else None, use_threads=False)
    with pa.ipc.new_file(sink, schema, options=options) as writer:
        for batch in file.iter_batches(4 * rows, columns=[column]):
            writer.write_table(pa.table(batch), rows)


@lru_cache(4096)
def _mapped(copy: Path, version: int) -> tuple[Any, int]:
    """The open copy, and the rows in each block. `version` tells a rewritten copy from the old."""
    with pa.memory_map(str(copy)) as file:
        options = pa.ipc.IpcReadOptions(use_threads=False)
        reader = pa.ipc.open_file(file.read_buffer(), options=options)
    return reader, int(reader.schema.metadata[b"rows"])


def _copied_cell(copy: Path, version: int, row: int) -> Any:
    reader, rows = _mapped(copy, version)
    return reader.get_batch(row // rows).column(0)[row % rows]


def _picture_columns(schema: Any) -> list[str]:
    return [f.name for f in schema if "binary" in str(f.type) and "list<" not in str(f.type)]


def _picture(shard: Path, cell: Callable[[int], Any], row: int) -> bytes:
    """A cell holds a picture's bytes, or else the path of its file."""
    value = cell(row).as_py()
    if blob := value.get("bytes") if isinstance(value, dict) else value:
        return blob
    if not (name := value and value.get("path")):
        raise OSError("the row holds no picture")
    paths = [folder / name for folder in nearby(shard)]
    return next(filter(Path.is_file, paths), paths[0]).read_bytes()


def class_labels(schema: Any) -> dict[str, list[str]]:
    """The names that this very file gives to each column's class numbers, if they are distinct."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {}).items()
    found = {name: kind["names"] for name, kind in features if "names" in kind and "_type" in kind}
    return {column: names for column, names in found.items() if 0 < len(set(names)) == len(names)}


def _as_text(source: Source, schema: Any, read: Callable, cells: dict) -> tuple[Source, Any]:
    """The columns as text, with names in place of class numbers."""
    # An embedding would fill the memory as text, and is no label either.
    stand_ins = {field.name: "[]" for field in schema if "list<" in str(field.type)}
    stand_ins |= dict.fromkeys(cells, "picture")
    table = read([name for name in schema.names if name not in stand_ins]).flatten()
    texts, named = {}, class_labels(schema)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in named:
            column = pa.array(named[name]).take(pc.if_else(pc.less(column, 0), None, column))
        elif not str(column.type).startswith(("int", "string", "large_string")):
            column = pa.array([None if cell is None else str(cell) for cell in column.to_pylist()])
        texts[name] = pc.utf8_trim_whitespace(column.cast("large_string")).fill_null("").to_pandas()
    pictures: dict = {name: partial(_picture, source.path, cell) for name, cell in cells.items()}
    source = replace(source, pictures=pictures, named=tuple(named))
    return source, pd.DataFrame(texts, range(len(table))).assign(**stand_ins)
