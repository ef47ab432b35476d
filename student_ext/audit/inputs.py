"""Features and labels are read from files or from memory, and checked against each other."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from student_ext.data import Data, InputError, Source, Split
from student_ext.data.labels.assembly import assembled
from student_ext.data.labels.classes import from_array
from student_ext.data.layouts.npz import checked_vectors, read_npy
from student_ext.data.layouts.tables import Table, read_table
from student_ext.data.names import plain
from student_ext.data.options import Options
from student_ext.data.split import strings

_TENSOR_NAMES = ("features", "embeddings")
_ROW_NUMBERS = ("", "unnamed:0", "index", "idx", "row", "rowid")  # as `plain` spells them


def load_features(
    features: Tensor | ArrayLike | Path,
    labels: Tensor | ArrayLike | Path,
    ids: ArrayLike | None = None,
    **columns: str | None,
) -> Data:
    """Return finite features [N, D] as they are stored, with their labels and ids."""
    x_name, y_name = _name(features, "features"), _name(labels, "labels")
    x, marker = checked_vectors(_array(features, x_name), x_name), columns.get("unlabelled")
    rows, table = np.arange(len(x)), None
    if isinstance(labels, str | Path) and Path(labels).suffix.lower() != ".npy":
        table = _table(Path(labels), columns, len(x))
    elif named := [name for key, name in columns.items() if name and key.endswith("_column")]:
        raise InputError(f"{y_name} is no table, so it has no column {named[0]!r}")
    given = table.labels(marker) if table else from_array(_array(labels, y_name), y_name, marker)
    if len(x) != (count := len(given)):
        counts = f"{x_name} has {len(x)} rows, but {y_name} has {count} labels"
        raise InputError(f"{counts}: {_unmatched(len(x), count, table)}")
    names = None if ids is None else strings(_array(ids, "ids").tolist())
    if names is not None and len(names) != len(x):
        raise InputError(f"there are {len(names)} ids for {len(x)} rows")
    if table and names is None:
        names = _ids(table, columns)
    sources = table.sources if table else (Source(Path(), "features"),)
    train = Split(rows if names is None else names, given, array=x, sources=sources)
    source = Path(labels) if isinstance(labels, str | Path) else None
    return assembled({"train": train}, "features", source, marker)


def _table(path: Path, columns: Options, rows: int) -> Table:
    table = read_table(path, columns, samples=False)
    table.columns.pop("split", None)  # every row is audited
    frame = table.frame
    source = table.sources[0]
    first = source.header + 1
    # In a single column, a spreadsheet saves an empty cell as an empty line.
    if frame.shape[1] == 1 and len(frame) < rows == frame.index[-1] + 1 - first:
        frame = frame.reindex(range(first, first + rows), fill_value="")
        return replace(table, frame=frame, sources=(replace(source, places=frame.index),))
    return table


def _ids(table: Table, columns: Options) -> np.ndarray | None:
    import pandas as pd

    for name, cells in () if columns.get("id_column") else table.frame.items():
        if name != table.columns.get("id") and plain(name) not in _ROW_NUMBERS:
            continue
        numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float)
        in_order = np.arange(len(numbers)) + min(numbers.min(), 1)
        if name != table.columns["label"] and np.array_equal(np.sort(numbers), in_order):
            table.refuse(
                numbers != in_order,
                "the ids are row numbers in another order. If they are the features' rows, sort"
                " the table by them; if the features are in the table's order, add"
                f" --id-column {name!r}",
            )
    return next((table.keys(role) for role in ("id", "path") if role in table.columns), None)


def _unmatched(rows: int, labels: int, table: Table | None) -> str:
    cause = f"row {min(rows, labels)} (from 0) has no {'label' if labels < rows else 'features'}"
    if table is None:
        return cause
    lines, header, column = table.frame.index, table.sources[0].header, table.columns["label"]
    if labels > rows:
        return (
            f"row {rows} (from 0), on line {lines[rows]}, has no features; the labels start on line"
            f" {lines[0]}, with {table['label'].iloc[0]!r} (if that is a heading, name it with"
            " --label-column)"
        )
    if len(gaps := np.flatnonzero(np.diff(lines) > 1)):
        return f"{cause}; is one missing after line {lines[gaps[0]]}?"
    if header > 0:
        return f"{cause}; if {column!r} on line {header} is a label, put a header `label` above it"
    return cause


def _name(source: object, default: str) -> str:
    return str(source) if isinstance(source, str | Path) else default


def _array(source: Tensor | ArrayLike | Path, name: str) -> np.ndarray:
    if isinstance(source, str | Path):
        path = Path(source)
        source = _safetensors(path) if path.suffix.lower() == ".safetensors" else read_npy(path)
    if isinstance(source, Tensor):
        tensor = source.detach().cpu()
        # NumPy has no bfloat16 or float8.
        return (
            tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
        ).numpy()
    try:
        return np.asarray(source)
    except ValueError:
        raise InputError(f"{name}: the rows are lists of different lengths") from None


def _safetensors(path: Path) -> Tensor:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            matrices = [name for name in names if len(file.get_slice(name).get_shape()) == 2]
            chosen = [name for name in matrices if name in _TENSOR_NAMES] or matrices
            if len(chosen) != 1:
                raise InputError(
                    f"{path} must hold one matrix, or one named 'features';"
                    f" it holds {', '.join(names) or 'nothing'}"
                )
            return file.get_tensor(chosen[0])
    except SafetensorError as error:
        raise InputError(f"{path} is not a safetensors file: {error}") from None
