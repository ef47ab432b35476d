"""Samples to predict on, which need no labels."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from . import lists, npz, shards
from .files import is_image_name
from .folders import find_images
from .split import Split
from .tables import read_table

_TABLES = {".csv", ".tsv", ".txt", ".jsonl"}


def load_samples(source: str | Path, **columns: str | None) -> Split:
    """An image, a folder, an array, a table of paths or texts, or shards, with every label -1."""
    source = Path(source)
    if not source.exists():
        raise FileNotFoundError(f"{source} does not exist")
    if source.suffix.lower() in (".npy", ".npz"):
        array = npz.unlabelled_array(source)
        return Split(np.arange(len(array)), np.full(len(array), -1), array=array)
    if shards.is_shards(source):
        return shards.read_shards(source, columns, labelled=False)[1]
    if source.is_dir() or is_image_name(source.name) or not _TABLES & set(source.suffixes):
        return find_images(source)
    return lists.samples(read_table(source, {"split_column": "none", **columns}, labelled=False))
