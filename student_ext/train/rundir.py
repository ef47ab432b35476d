"""A run's directory: who may write there, and files that are whole or absent."""

from __future__ import annotations

import json
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import torch
from filelock import FileLock, Timeout

from .settings import Runtime
from .world import World, joined

FORMAT = 1
SETTINGS, CHECKPOINT, METRICS = "settings.json", "checkpoint.pt", "metrics.json"
_LOCK, _PARTIAL = ".lock", ".partial"


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(_PARTIAL)
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _checked(content: Any, path: Path) -> dict[str, Any]:
    found = content.get("format") if isinstance(content, dict) else None
    if found != FORMAT:
        raise ValueError(f"{path} has format {found}; this version reads format {FORMAT}")
    return {key: value for key, value in content.items() if key != "format"}


def write_json(path: Path, content: dict[str, Any]) -> None:
    with _replacing(path) as file:
        file.write(json.dumps({"format": FORMAT} | content, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _checked(json.loads(path.read_bytes()), path)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error


def save_checkpoint(directory: Path, state: dict[str, Any]) -> None:
    with _replacing(directory / CHECKPOINT) as file:
        torch.save({"format": FORMAT} | state, file)


def load_checkpoint(directory: Path) -> dict[str, Any]:
    path = directory / CHECKPOINT
    if not path.exists():
        raise ValueError(f"{directory} holds no {CHECKPOINT}; give a run's --output directory")
    try:
        return _checked(torch.load(path, map_location="cpu", weights_only=True), path)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged, or is no checkpoint of student-ext") from error


def _refuse_foreign(directory: Path, marker: str, resume: bool) -> None:
    """Raise unless the directory is unused, or is to be resumed and holds `marker`."""
    if (directory / marker).exists():
        if not resume:
            raise ValueError(f"{directory} holds a run; add --resume, or choose another --output")
    elif directory.exists() and {p.name for p in directory.iterdir()} - {_LOCK, _PARTIAL}:
        raise ValueError(f"{directory} is not empty and has no {marker}; choose another --output")


@contextmanager
def _locked(directory: Path, marker: str, resume: bool) -> Iterator[None]:
    _refuse_foreign(directory, marker, resume)
    directory.mkdir(parents=True, exist_ok=True)
    try:  # the system frees this lock if the process is killed
        lock = FileLock(directory / _LOCK).acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another process is writing to {directory}") from None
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
