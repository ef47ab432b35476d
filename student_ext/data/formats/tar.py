"""A WebDataset tar file is indexed once, and its pictures are then read where they lie.

The reader in `datasets` is not used, as it loses members that are out of order or have a dot in
their key, and takes a file that was cut short for a whole one.
"""

import gzip
import json
import shutil
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..files import is_hidden, is_image_name
from ..split import Source
from .cache import cached
from .text import as_text

_CELLS = ("cls", "label", "txt", "json")  # the suffixes of the members that hold a sample's cells
_SPAN = [".start", ".size"]  # the columns that say where a picture lies


def read_tar(shard: Path) -> tuple[Source, Any]:
    path = shard.absolute()
    with gzip.open(shard) as packed, open(shard, "rb") as file:
        if file.read(2) == b"\x1f\x8b":  # gzip has no way to the middle of a file
            path = cached(shard, "tar", partial(shutil.copyfileobj, packed))
    frame = pd.read_feather(cached(shard, "index", lambda file: _index(path).to_feather(file)))
    spans = np.stack([frame.pop(name).to_numpy() for name in _SPAN], 1)
    pictures: dict = {"image": partial(_picture, path, spans)} if spans.any() else {}
    return Source(shard, "tar", pictures=pictures), frame


def _picture(path: Path, spans: np.ndarray, row: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        file.seek(spans[row, 0])
        return file.read(spans[row, 1])


def _index(path: Path) -> Any:
    """Each key's cells, and where its picture lies. Keys are in the order of their first member."""
    members = dict[tuple[str, str], dict]()
    for stem, suffix, cells in _members(path):
        if members.setdefault((stem, suffix), cells) is not cells:
            raise tarfile.ReadError(f"it holds {stem}.{suffix} twice")
    keys = {stem for stem, suffix in members if suffix in _CELLS}
    rows: dict[str, dict] = {}
    for (stem, suffix), cells in members.items():
        row = rows.setdefault(key := sample_key(stem, keys) or stem, {})
        if _SPAN[0] in row and _SPAN[0] in cells:
            raise tarfile.ReadError(f"it has two pictures for the key {key!r}")
        row |= cells | row if suffix == "json" else cells  # KEY.label outranks a label in KEY.json
    frame = pd.DataFrame(list(rows.values()), list(rows), dtype=object)
    spans = frame.reindex(columns=_SPAN).astype(float).fillna(0).astype(np.int64)
    return as_text(frame.drop(columns=_SPAN, errors="ignore")).join(spans)


def sample_key(stem: str, keys: set[str]) -> str:
    """The one of `keys` that a member belongs to, as KEY.input.jpg does to KEY, or else ""."""
    while stem and stem not in keys:
        stem = stem.rpartition(".")[0]
    return stem


def _members(path: Path) -> Iterator[tuple[str, str, dict]]:
    """Each file's name without its suffix, that suffix, and the cells that the file gives."""
    with open(path, "rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            if member.isdir() or is_hidden(member.name.rpartition("/")[2]):
                continue
            if not member.isfile() or member.issparse():
                raise tarfile.ReadError(f"{member.name} is a link; pack the file itself")
            stem, _, suffix = member.name.rpartition(".")
            suffix, cells = suffix.lower(), dict[str, Any]()
            if suffix in _CELLS:
                file.seek(member.offset_data)
                text = file.read(member.size).decode("utf-8-sig")
                column = "text" if suffix == "txt" else suffix
                cells = {**json.loads(text)} if suffix == "json" else {column: text}
            elif is_image_name(member.name):
                cells = {"image": member.name, ".start": member.offset_data, ".size": member.size}
            yield stem or suffix, suffix, cells
        # tarfile ends quietly at a header that is cut or damaged. A whole file ends in zeros.
        file.seek(archive.offset)
        if len(end := file.read(1 << 24)) < tarfile.BLOCKSIZE or end.strip(b"\0"):
            raise tarfile.ReadError(f"it is cut short or damaged at byte {archive.offset:,}")
