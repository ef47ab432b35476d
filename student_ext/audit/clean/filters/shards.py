"""Tar and Parquet shards are filtered with the files in which img2dataset repeats a label."""

from __future__ import annotations

import io
import json
import os
import tarfile
from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from functools import partial
from pathlib import Path

from student_ext.data import Split
from student_ext.data.files import is_hidden

from .edits import Edits, Plan
from .records import with_label


def plan_tar(edits: Edits, plan: Plan) -> None:
    from . import arrow

    shard = edits.source.path
    plan.rewrite(shard, partial(_rewrite_tar, edits))
    if (table := shard.with_suffix(".parquet")).exists():
        plan.rewrite(table, partial(arrow.rewrite_parquet, arrow.by_key(table, edits)))
    if len(edits.dropped) == len(edits.source.places):  # many readers fail on an empty shard
        plan.omit(shard)
        plan.omit(table)


def plan_parquet(edits: Edits, samples: Split, plan: Plan) -> None:
    from . import arrow

    source = edits.source
    plan.rewrite(source.path, partial(arrow.rewrite_parquet, edits))
    if len(edits.dropped) == len(source.places):
        plan.omit(source.path)
    if not (samples.path(0) and (folder := source.path.with_suffix("")).is_dir()):
        return
    # img2dataset's default is a folder of KEY.jpg, KEY.json and KEY.txt beside each table.
    keys = arrow.keys(source.path)
    dropped = {keys[row] for row in edits.dropped} if keys else set()
    for name in os.listdir(folder):
        if name.rpartition(".")[0] in dropped:
            plan.omit(folder / name)
    for row, label in edits.relabelled.items() if keys else ():
        path = folder / f"{keys[row]}.json"
        plan.rewrite(path, partial(_rewrite_record, path, edits.column, label.name))


def _rewrite_record(path: Path, column: str, name: str, target: Path) -> None:
    blob = path.read_bytes()
    numbers = _holds_numbers([blob], column)
    target.write_bytes(with_label(blob.decode(), column, name, numbers, add=False).encode())


def _holds_numbers(records: Iterable[bytes], column: str) -> bool:
    """Say whether the first of these records that has a label has something other than text."""
    labels = (json.loads(record).get(column) for record in records)
    return not isinstance(next((label for label in labels if label not in (None, "")), 0), str)


def _rewrite_tar(edits: Edits, target: Path) -> None:
    """Copy the members in their order. A label is a member such as KEY.cls, or is in KEY.json."""
    shard, column = edits.source.path, edits.column
    suffix = "txt" if column == "text" else column
    packed = shard.suffix.lower() != ".tar"
    with tarfile.open(shard) as old, tarfile.open(target, "w:gz" if packed else "w") as new:

        def read(member: tarfile.TarInfo) -> bytes:
            file = old.extractfile(member)
            return file.read() if file else b""

        def add(member: tarfile.TarInfo, name: str, blob: bytes) -> None:
            member = copy(member)
            member.name, member.size = name, len(blob)
            stale = ("path", "size")
            member.pax_headers = {k: v for k, v in member.pax_headers.items() if k not in stale}
            new.addfile(member, io.BytesIO(blob))

        keys = set(edits.source.places)
        members = [(member, *_key_and_suffix(member, keys)) for member in old]
        suffixes = defaultdict(set)
        for _, key, kind in members:
            suffixes[key].add(kind)
        # A sample that has no label yet gets it where the others have theirs.
        home = suffix if suffix in ("cls", "label", "txt") else "json"
        home = home if any(home in kinds for kinds in suffixes.values()) else "json"
        records = (read(m) for m, key, kind in members if key and kind == "json")
        numbers = _holds_numbers(records, column)
        for member, key, kind in members:
            if key in edits.dropped:
                continue
            blob, label = read(member), edits.relabelled.get(key)
            if label and kind == "json":
                text = with_label(blob.decode(), column, label.name, numbers, add=home == kind)
                blob = text.encode()
            elif label and kind == home:
                blob = label.name.encode() + blob[len(blob.rstrip()) :]
            add(member, member.name, blob)
            if label and home not in suffixes[key]:
                suffixes[key].add(home)
                record = with_label("{}", column, label.name, numbers, add=True)
                add(member, f"{key}.{home}", (record if home == "json" else label.name).encode())


def _key_and_suffix(member: tarfile.TarInfo, keys: set[str]) -> tuple[str, str]:
    """Return the sample that a member belongs to, or else "", and the member's suffix."""
    from student_ext.data.formats.tar import sample_key

    stem, _, suffix = member.name.rpartition(".")
    if member.isdir() or is_hidden(member.name.rpartition("/")[2]):
        return "", ""
    return sample_key(stem, keys), suffix.lower()
