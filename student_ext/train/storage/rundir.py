"""A run's directory: its files' names and format, and who may write there."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from student_ext.data import InputError, replacing
from student_ext.train.settings import Runtime
from student_ext.train.world import World, joined

FORMAT = 3
SETTINGS, CHECKPOINT, METRICS = "settings.json", "checkpoint.pt", "metrics.json"
ENCODER, LOG = "encoder", "train.log"
_LOCK = ".lock"


def format_of(content: Any, path: Path) -> int:
    found = content.get("format") if isinstance(content, dict) else None
    if not isinstance(found, int) or not 1 <= found <= FORMAT:
        raise InputError(f"{path} has format {found}; this version reads formats 1 to {FORMAT}")
    return found


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps({"format": FORMAT} | content, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    format_of(content, path)
    return {key: value for key, value in content.items() if key != "format"}


def _refuse_foreign(directory: Path, marker: str, resume: bool) -> None:
    """Raise unless the directory is unused, or is to be resumed and holds `marker`."""
    if (directory / marker).exists():
        if not resume:
            raise InputError(f"{directory} holds a run; add --resume, or choose another --output")
    elif directory.is_file():
        raise InputError(f"{directory} is a file; choose another --output")
    elif directory.exists() and not all(map(_is_left_over, directory.iterdir())):
        raise InputError(f"{directory} is not empty and has no {marker}; choose another --output")


def _is_left_over(path: Path) -> bool:
    return path.name in (_LOCK, LOG) or path.match(".*partial")


@contextmanager
def _locked(directory: Path, marker: str, resume: bool) -> Iterator[None]:
    _refuse_foreign(directory, marker, resume)
    directory.mkdir(parents=True, exist_ok=True)
    try:  # the system frees this lock if the process is killed
        lock = FileLock(directory / _LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is writing to {directory}") from None
    with lock:
        _refuse_foreign(directory, marker, resume)  # a run may have come and gone before the lock
        yield


@contextmanager
def claimed(directory: Path, marker: str, runtime: Runtime) -> Iterator[World]:
    """The processes of a run, whose rank 0 has sole use of the directory."""
    with (
        joined(runtime.device) as world,
        _locked(directory, marker, runtime.resume) if world.main else nullcontext(),
    ):
        yield world
