"""The cleaned data gets a new place, and arrives there whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from student_ext.data import Data, InputError
from student_ext.data.formats import SHARDS, TABLES
from student_ext.data.published import vision

_SUFFIXES = (*(f"{name}.gz" for name in TABLES), *TABLES, *SHARDS, ".npz", ".npy", ".safetensors")
_STAGE = ".{}.clean.partial"


@dataclass(frozen=True)
class Destination:
    output: Path
    folder: Path  # it receives the files
    names: list[str]  # of the data's files in it, or none if it is the copy of a folder
    record: str
    export: str  # ".csv" or ".npz" if the data changes its format, or else ""

    @property
    def data(self) -> list[Path]:
        return [self.folder / name for name in self.names] or [self.folder]


def destination(data: Data, paths: list[Path], output: Path) -> Destination:
    """`output` is a new folder or file. `paths` are DATA, or FEATURES and LABELS."""
    if os.path.lexists(output) and output.resolve() in map(Path.resolve, paths):
        raise InputError(f"{output} is the data, which is never changed: name another place")
    own = _suffix(paths[0]) if len(paths) == 1 and paths[0].is_file() else ""
    if suffix := _suffix(output):
        if suffix != own and suffix not in _exports(data):
            advice = f" or a {own} file" * bool(own)
            raise InputError(f"{output}: this data has no {suffix} form; name a folder{advice}")
        record = f"{output.name[: -len(suffix)]}.changes.csv"
        return Destination(output, output.parent, [output.name], record, suffix * (suffix != own))
    if data.kind in vision.DATASETS:  # torchvision accepts only the published files
        return Destination(output, output, ["data.npz"], "changes.csv", ".npz")
    names = [path.name for path in paths if path.is_file()]
    if len(names) == 1 and data.kind != "shards":  # a shard's name is part of its samples' ids
        names = [f"data{own or paths[0].suffix}"]
    # Data that has been cleaned before brings its own record along.
    records = chain(["changes.csv"], (f"changes-{n}.csv" for n in count(2)))
    record = next(r for r in records if r not in names and not os.path.lexists(paths[0] / r))
    return Destination(output, output, names, record, "")


def _suffix(path: Path) -> str:
    return next((suffix for suffix in _SUFFIXES if path.name.lower().endswith(suffix)), "")


def _exports(data: Data) -> list[str]:
    listed = data.train.path(0) or data.train.texts is not None or data.kind == "features"
    arrays = data.kind == "features" or data.kind in vision.DATASETS
    return [".csv"] * bool(listed) + [".npz"] * arrays


def check_free(place: Destination) -> None:
    """Refuse to overwrite anything. What a killed command has left behind does not count."""
    if place.folder != place.output:
        taken = [p for p in (place.output, place.folder / place.record) if os.path.lexists(p)]
    elif place.output.is_dir():
        taken = [place.output] * bool({*os.listdir(place.output)} - {_stage_name(place)})
    else:
        taken = [place.output] * os.path.lexists(place.output)
    if taken:
        raise InputError(f"{taken[0]} exists, and nothing is overwritten: choose another name")


def _stage_name(place: Destination) -> str:
    return _STAGE.format(place.output.resolve().name)


@contextmanager
def staged(place: Destination) -> Iterator[Path]:
    """Yield a hidden folder, whose content moves to `place.folder` once it is complete."""
    from filelock import FileLock, Timeout

    # A new folder arrives by one rename. One that exists may be a mount point, so it is filled.
    is_new = not place.folder.exists()
    home = place.folder.absolute().parent if is_new else place.folder
    (stage := home / _stage_name(place)).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(stage / "lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"another command is writing {place.output}: wait for it") from None
    with lock:
        try:
            shutil.rmtree(content := stage / "content", ignore_errors=True)
            content.mkdir()
            yield content
            moves = [(path, place.folder / path.name) for path in content.iterdir()]
            for _, target in moves:
                if os.path.lexists(target):
                    raise InputError(f"{target} exists, and nothing is overwritten: move it away")
            for path, target in [(content, place.folder)] if is_new else moves:
                path.rename(target)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
