"""pyarrow filters Parquet files and `save_to_disk` folders, a batch at a time."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from student_ext.data import InputError, Source
from student_ext.data.files import nearby
from student_ext.data.formats.arrow import class_labels

from .edits import Edits, Plan


def rewrite_parquet(edits: Edits, target: Path) -> None:
    """Write the file with its own schema, row groups and compression."""
    with pq.ParquetFile(edits.source.path) as file:
        first = file.metadata.row_group(0)
        chunks = [first.column(n) for n in range(first.num_columns)]
        codecs = {c.path_in_schema: c.compression.replace("UNCOMPRESSED", "NONE") for c in chunks}
        int96 = any(chunk.physical_type == "INT96" for chunk in chunks)
        groups = map(file.read_row_group, range(file.num_row_groups))
        with pq.ParquetWriter(
            target, file.schema_arrow, compression=codecs, use_deprecated_int96_timestamps=int96
        ) as writer:
            for table in _filtered(groups, edits, 0):
                writer.write_table(table, len(table))


def plan_saved(edits: Edits, plan: Plan) -> None:
    """Filter the Arrow files of one split, whose rows are numbered through them all."""
    folder, first = edits.source.path, 0
    state = json.loads((folder / "state.json").read_text("utf-8"))
    for entry in state["_data_files"]:
        path = folder / entry["filename"]
        plan.rewrite(path, partial(_rewrite_stream, path, edits, first))
        with pa.memory_map(str(path)) as file:
            first += sum(map(len, pa.ipc.open_stream(file)))
    # Under the old fingerprint, `datasets` would serve results that it cached for the old rows.
    changes = sorted(edits.dropped), [(row, new.name) for row, new in edits.relabelled.items()]
    digest = hashlib.sha256(repr((state["_fingerprint"], changes)).encode())
    text = json.dumps(state | {"_fingerprint": digest.hexdigest()[:16]}, indent=2)
    plan.rewrite(folder / "state.json", lambda target: target.write_text(text, "utf-8"))


def keys(path: Path) -> list[str]:
    """Return the key of each row in one of img2dataset's tables, and none for another table."""
    with pq.ParquetFile(path) as file:
        return file.read(["key"])["key"].to_pylist() if "key" in file.schema_arrow.names else []


def by_key(path: Path, edits: Edits) -> Edits:
    """Return a tar file's edits as those of the table that img2dataset writes beside it."""
    rows = list(enumerate(keys(path)))
    labels = edits.relabelled if edits.column in pq.read_schema(path).names else {}
    return Edits(
        Source(path, "parquet", columns=edits.source.columns),
        {row for row, key in rows if key in edits.dropped},
        {row: labels[key] for row, key in rows if key in labels},
    )


def picture_folder(source: Source, root: Path | None) -> Path | None:
    """Return the folder of a Parquet file's pictures, if they lie outside it, or at `root`."""
    if root:
        own = source.path.with_suffix("")  # as img2dataset lays them out
        return own if keys(source.path) and own.is_dir() else root
    if source.columns.get("path") not in source.pictures:
        return None
    with pq.ParquetFile(source.path) as file:
        cells = next(file.iter_batches(16, columns=[source.columns["path"]]))[0].to_pylist()
    paths = [c["path"] for c in cells if isinstance(c, dict) and c.get("path") and not c["bytes"]]
    paths = [path for path in paths if not Path(path).is_absolute()]
    return next((f for f in nearby(source.path) for path in paths if (f / path).is_file()), None)


def _rewrite_stream(path: Path, edits: Edits, first: int, target: Path) -> None:
    with pa.memory_map(str(path)) as file:
        reader = pa.ipc.open_stream(file)
        with pa.ipc.new_stream(str(target), reader.schema) as writer:
            for table in _filtered(map(pa.table, reader), edits, first):
                writer.write_table(table)


def _filtered(tables: Iterable[Any], edits: Edits, first: int) -> Iterator[Any]:
    for table in tables:
        rows = range(first, first := first + len(table))
        labels = edits.relabelled
        if names := {n: labels[row].name for n, row in enumerate(rows) if row in labels}:
            table = _relabelled(table, edits, names)
        if any(kept := [row not in edits.dropped for row in rows]):
            yield table.filter(kept)


def _relabelled(table: Any, edits: Edits, names: dict[int, str]) -> Any:
    values, classes = list(names.values()), class_labels(table.schema).get(edits.column)
    if classes:  # each file numbers its classes itself
        numbers = {name.strip(): str(number) for number, name in enumerate(classes)}
        if lacking := set(values) - numbers.keys():
            raise InputError(
                f"{edits.source.path}: its ClassLabel has no class {min(lacking)!r} to relabel to"
            )
        values = [numbers[name] for name in values]
    # The column `a.b` may be the field b of the column a.
    whole = edits.column in table.column_names
    name, _, inner = (edits.column, "", "") if whole else edits.column.partition(".")
    column = table[name].combine_chunks()
    if inner:
        parts = dict(zip(column.type.names, column.flatten(), strict=True))
        parts[inner] = _replaced(parts[inner], list(names), values)
        empty = column.is_null().to_numpy(False, writable=True)
        empty[list(names)] = False
        column = pa.StructArray.from_arrays(parts.values(), None, column.type, pa.array(empty))
    else:
        column = _replaced(column, list(names), values)
    return table.set_column(table.column_names.index(name), table.field(name), column)


def _replaced(column: Any, rows: list[int], values: list[str]) -> Any:
    """Return the column with these values, as its own type, at these rows."""
    if pa.types.is_dictionary(column.type):  # the categories keep their order
        new = pa.array(values).cast(column.type.value_type).to_pylist()
        known = {v: n for n, v in enumerate(dict.fromkeys([*column.dictionary.to_pylist(), *new]))}
        indices = _replaced(column.indices, rows, [str(known[value]) for value in new])
        categories = pa.array(known.keys(), column.type.value_type)
        return pa.DictionaryArray.from_arrays(indices, categories, ordered=column.type.ordered)
    order = np.arange(len(column))
    order[rows] = len(column) + np.arange(len(rows))
    return pa.concat_arrays([column, pa.array(values).cast(column.type)]).take(order)
