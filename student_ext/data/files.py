"""Which files count as images, and how files are written."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".jp2", ".ppm", ".pgm", ".pbm"),
)
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")  # they hold thumbnails and deleted files
_RUN_FILES = ("settings.json", "checkpoint.pt")  # a training run's folder, whose plots are no data


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def contents(folder: str | Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders and of its images, without stray files."""
    folders, images = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                continue
            if entry.is_dir():
                folders.append(entry.name)
            elif is_image_name(entry.name):
                images.append(entry.name)
    return sorted(folders), sorted(images)


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """The images at any depth, as sorted paths relative to `folder`. Links are followed."""
    if (real := folder.resolve()) in above or all((folder / name).exists() for name in _RUN_FILES):
        return
    folders, images = contents(folder)
    yield from images
    for name in folders:
        yield from (f"{name}/{path}" for path in walk(folder / name, (*above, real)))


@contextmanager
def replacing(path: str | Path) -> Iterator[TextIO]:
    """A text file that takes the place of `path` only once it is complete."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
