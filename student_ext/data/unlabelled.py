"""Samples to predict on, which need no labels."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from .files import is_image_name
from .layouts import lists, npz, shards
from .layouts.folders import find_images
from .layouts.tables import read_table
from .split import Split

_TABLES = {".csv", ".tsv", ".txt", ".jsonl"}


def load_samples(
    source: str | Path, say: Callable[[str], object] | None = None, **columns: str | None
) -> Split:
    """An image, a folder, an array, a table of paths or texts, or shards, with every label -1.

    `say` is told what was read.
    """
    split, taken = _read(Path(source), columns)
    if say and split.path(0) != Path(source):
        parts = [f"{len(split):,} samples", *(f"{role} = {name!r}" for role, name in taken.items())]
        say(f"Read {source}: {', '.join(parts)}")
    return split


def _read(source: Path, columns: dict[str, str | None]) -> tuple[Split, dict[str, str]]:
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    if source.suffix.lower() in (".npy", ".npz"):
        array = npz.unlabelled_array(source)
        return Split(np.arange(len(array)), np.full(len(array), -1), array=array), {}
    if shards.is_shards(source):
        table, split = shards.read_shards(source, columns, labelled=False)
        return split, table.columns
    if source.is_dir() or is_image_name(source.name) or not _TABLES & set(source.suffixes):
        return find_images(source), {}
    table = read_table(source, {"split_column": "none", **columns}, labelled=False)
    return lists.samples(table), table.columns
