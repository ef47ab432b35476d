"""Features and labels, from files or from memory, checked against each other."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from student_ext.data import Data, InputError, Split
from student_ext.data.labels import Labels, from_array, whole_number
from student_ext.data.npz import checked_vectors
from student_ext.data.strings import Strings
from student_ext.data.tables import Table, read_table

_TENSOR_NAMES = ("features", "embeddings")


def load_features(
    features: Tensor | ArrayLike | Path,
    labels: Tensor | ArrayLike | Path,
    ids: ArrayLike | None = None,
    **columns: str | None,
) -> Data:
    """Finite features [N, D] as they are stored, with their labels and ids."""
    x, given, names = read_inputs(features, labels, ids, columns.get("label_column"))
    rows = np.arange(len(x))
    return Data(Split(names or rows, given.indices, array=x, rows=rows), given.classes, "features")


def read_inputs(
    features: Tensor | ArrayLike | Path,
    labels: Tensor | ArrayLike | Path,
    ids: ArrayLike | None,
    column: str | None,
) -> tuple[np.ndarray, Labels, Strings | None]:
    """Finite features [N, D], their labels, and their ids if they have any."""
    x_name, y_name = _name(features, "features"), _name(labels, "labels")
    x = checked_vectors(_array(features), x_name)
    table = None
    if isinstance(labels, str | Path) and Path(labels).suffix.lower() != ".npy":
        table = _table(Path(labels), column, len(x))
    elif column is not None:
        raise InputError(f"{y_name} is no table, so it has no column {column!r}")
    given = table.labels if table else from_array(_array(labels), y_name)
    if len(x) != len(given):
        counts = f"{x_name} has {len(x)} rows, but {y_name} has {len(given)} labels"
        raise InputError(f"{counts}: {_unmatched(len(x), len(given), table)}")
    if len(given.classes) < 2:
        raise InputError(
            f"{y_name} has one class, {given.classes[0]!r}; an audit needs two or more"
        )
    if len(given.classes) == len(given) > 100:
        raise InputError(f"{y_name}: no two labels are equal, so these look like ids, not classes")
    names = table.keys if table else None
    if ids is not None:
        names = Strings(map(str, _array(ids).tolist()))
        if len(names) != len(x):
            raise InputError(f"there are {len(names)} ids for {len(x)} rows")
    return x, given, names


def _table(path: Path, column: str | None, rows: int) -> Table:
    table = read_table(path, column=column)
    labels = table.labels
    first = labels.classes[labels.indices[0]]
    # One row too many, whose word comes nowhere else: a heading of the user's own.
    surplus = len(labels) == rows + 1 and table.lines[0] == 1
    if surplus and whole_number(first) is None and labels.indices[0] not in labels.indices[1:]:
        return read_table(path, column=first)
    return table


def _unmatched(rows: int, labels: int, table: Table | None) -> str:
    if labels < rows:
        message = f"row {labels} (from 0) has no label"
        if table is not None and len(gaps := np.flatnonzero(np.diff(table.lines) > 1)):
            message += f"; is one missing on the empty line {table.lines[gaps[0]] + 1}?"
        return message
    if table is None:
        return f"row {rows} (from 0) has no features"
    message = f"row {rows} (from 0), on line {table.lines[rows]}, has no features"
    first = table.labels.classes[table.labels.indices[0]]
    return f"{message}; the labels start on line {table.lines[0]}, with {first!r}"


def _name(source: object, default: str) -> str:
    return str(source) if isinstance(source, str | Path) else default


def _array(source: Tensor | ArrayLike | Path) -> np.ndarray:
    if isinstance(source, str | Path):
        path = Path(source)
        source = _safetensors(path) if path.suffix.lower() == ".safetensors" else _npy(path)
    if isinstance(source, Tensor):
        tensor = source.detach().cpu()
        # NumPy has no bfloat16 or float8.
        return (
            tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
        ).numpy()
    return np.asarray(source)


def _npy(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        hint = "; save names with .astype(str)" if "objects" in str(error) else ""
        raise InputError(
            f"{path} is not a plain .npy array: {str(error).rstrip('.')}{hint}"
        ) from None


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
