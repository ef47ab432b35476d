"""Parquet files and WebDataset tar files, through Hugging Face's `datasets`."""

from __future__ import annotations

import glob
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError, UnreadableImage
from ..files import contents, is_image_name, walk
from ..formats.delimited import as_text
from ..names import split_name
from ..split import Data, Split
from ..strings import Strings
from . import lists
from .tables import Options, Table, choose_columns

if TYPE_CHECKING:
    from PIL.Image import Image

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".parquet")


def is_shards(source: Path) -> bool:
    """A shard, or a folder that has more of them than pictures, and no class folders."""
    if not source.is_dir():
        return source.name.endswith(_SUFFIXES)
    folders, images = contents(source)
    return not any(any(walk(source / n)) for n in folders) and len(_find(source)) > len(images)


def _find(source: Path) -> list[str]:
    names = sorted(glob.glob("**", root_dir=source, recursive=True))
    found = [name for name in names if name.endswith(_SUFFIXES) and (source / name).is_file()]
    # img2dataset writes each tar file's metadata beside it, as Parquet.
    return [name for name in found if not name.endswith(".parquet")] or found


@dataclass(frozen=True)
class _Pictures:
    """Random access to mapped Arrow files. A worker process gets their paths, not their content."""

    dataset: Any  # of one column

    def __call__(self, row: int, name: str) -> Image:
        from ..samples.images import read_image

        cell = self.dataset[row].column(0)[0].as_py()
        if not (blob := cell["bytes"] if isinstance(cell, dict) else cell):
            raise UnreadableImage(f"{name}: the row holds no picture")
        return read_image(name, blob)


def load_shards(source: Path, options: Options) -> Data:
    table, whole = read_shards(source, options)
    data = lists.labelled(table, whole, options.get("unlabelled"))
    return replace(data, kind="shards", table=None if whole.shards else table.frame.copy)


def read_shards(source: Path, options: Options, labelled: bool = True) -> tuple[Table, Split]:
    """The shards' columns as text, and their pictures or texts. Ids are SHARD/KEY or SHARD/ROW."""
    root, names = (source, _find(source)) if source.is_dir() else (source.parent, [source.name])
    if not names:
        raise InputError(f"{source} holds no Parquet or tar files")
    read = _parquet if names[0].endswith(".parquet") else _tars
    try:
        pictures, frame, shard, keys = read([(root / name).absolute() for name in names])
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # the readers raise many types, and `datasets` wraps some
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise InputError(f"{source}: cannot read the shards: {cause}") from error
    frame.index = [f"{names[n]}/{key}" for n, key in zip(shard, keys, strict=True)]
    splits = [split_name(name, within=True) for name in names]
    if source.is_dir() and any(splits) and not options.get("split_column"):
        if None in splits:
            raise InputError(
                f"{root / names[splits.index(None)]} has no split in its name, as the other shards"
                " do; rename it, or add --split-column none"
            )
        frame["split"] = np.array(splits, object)[shard]

    named = options.get("text_column") or options.get("path_column")
    if not (chosen := [name for name in pictures if name == (named or name)]):
        table = Table(source, frame, choose_columns(source, frame, options, True, labelled))
        whole = lists.samples(table)
        return table, replace(whole, ids=Strings(frame.index)) if whole.texts else whole
    if len(chosen) > 1:
        raise InputError(f"{source}: choose one of {', '.join(chosen)} with --path-column")
    columns = choose_columns(source, frame, {**options, "path_column": None}, False, labelled)
    columns = {role: columns[role] for role in ("label", "split") if role in columns}
    rows, reader = np.arange(len(frame)), _Pictures(pictures[chosen[0]].with_format("arrow"))
    whole = Split(Strings(frame.index), np.full_like(rows, -1), rows=rows, shards=reader)
    return Table(source, frame, columns | {"path": chosen[0]}), whole


Rows = tuple[dict[str, Any], Any, Any, Any]  # columns of pictures; the others; shards; keys


def _parquet(files: list[Path]) -> Rows:
    import datasets
    import pyarrow.parquet as pq

    # Not load_dataset, which reports each call to a server.
    dataset = datasets.Dataset.from_parquet([glob.escape(str(file)) for file in files], "shards")
    kinds = {field.name: str(field.type) for field in dataset.data.schema}
    pictures = {n: dataset.select_columns(n) for n, kind in kinds.items() if "binary" in kind}
    # An embedding would fill the memory as text, and is no label either.
    nested = [name for name, kind in kinds.items() if "list<" in kind and name not in pictures]
    others = dataset.data.table.drop_columns([*pictures, *nested]).flatten()
    frame = as_text(others.to_pandas(integer_object_nulls=True, ignore_metadata=True))
    for name, feature in dataset.features.items():
        classes = feature.names if isinstance(feature, datasets.ClassLabel) else []
        if classes and len(set(classes)) == len(classes):
            frame[name] = frame[name].map({str(n): c for n, c in enumerate(classes)}).fillna("")
    counts = [pq.read_metadata(file).num_rows for file in files]
    keys = (key for count in counts for key in range(count))
    shard = np.repeat(np.arange(len(files)), counts)
    return pictures, frame.assign(**dict.fromkeys(nested, "[]")), shard, keys


def _tars(files: list[Path]) -> Rows:
    import datasets
    import pandas as pd

    kinds = {"shard": "int64", "key": "string", "cells": "string", "image": "binary"}
    stamps = tuple((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    dataset = datasets.Dataset.from_generator(
        _tar_samples,
        datasets.Features({name: datasets.Value(kind) for name, kind in kinds.items()}),
        gen_kwargs={"files": stamps},  # the cache's key
        split="shards",
        writer_batch_size=100,
    )
    column = {name: dataset.data.column(name) for name in kinds}
    frame = pd.DataFrame(map(json.loads, column["cells"].to_pylist()), dtype=object)
    has_pictures = column["image"].null_count < len(dataset)
    pictures = {"image": dataset.select_columns("image")} if has_pictures else {}
    return pictures, as_text(frame), column["shard"].to_numpy(), column["key"].to_pylist()


def _tar_samples(files: tuple[tuple[str, int, int], ...]) -> Iterator[dict[str, Any]]:
    """The files KEY.FIELD of each key as one sample.

    The library's WebDataset builder takes its fields from five samples, and would drop a later
    picture that has another suffix.
    """
    from datasets import DownloadManager

    def key_of(member: tuple[str, Any]) -> str:
        folder, slash, name = member[0].rpartition("/")
        return folder + slash + name.partition(".")[0]

    for shard, (path, *_) in enumerate(files):
        for key, members in groupby(DownloadManager().iter_archive(path), key_of):
            fields = {name[len(key) + 1 :].lower(): file.read() for name, file in members}
            images = [blob for name, blob in fields.items() if is_image_name(f".{name}")]
            if len(images) > 1:
                raise InputError(f"{path} has {len(images)} pictures for the key {key}")
            cells = json.loads(fields.get("json", "{}"))
            for name in sorted(fields.keys() & {"cls", "label", "txt"}):
                cells["text" if name == "txt" else name] = fields[name].decode()
            image = images[0] if images else None
            yield {"shard": shard, "key": key, "cells": json.dumps(cells), "image": image}
