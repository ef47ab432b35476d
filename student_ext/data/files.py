"""Which files count as images, and how files are written."""

import csv
import errno
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

from .errors import InputError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".jp2", ".ppm", ".pgm", ".pbm"),
)
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")  # they hold thumbnails and deleted files
_RUN_FILES = ("settings.json", "checkpoint.pt")  # a training run's folder, whose plots are no data
_REPORTS = (".csv", ".html", ".onnx", ".pt2")  # no folder's layout reads these
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Text that a spreadsheet would run, or such text behind apostrophes of its own.
FORMULA = r"'*(?!-[0-9]+(\.[0-9]+)?\Z)(\s*[=+@-]|[\t\r\n])"


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def nearby(table: Path) -> list[Path]:
    """The folders from which a table's relative paths may start."""
    folder = table.absolute().parent
    return [folder, folder / table.stem, folder / "images", folder.parent, Path.cwd()]


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "student-ext")
    return Path(os.environ.get("STUDENT_EXT_CACHE") or usual)


def contents(folder: str | Path, skipped: Counter | None = None) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders and of its images. `skipped` counts other files."""
    folders, images = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if entry.is_dir():
                folders.append(entry.name)
            elif is_image_name(entry.name):
                images.append(entry.name)
            elif skipped is not None:
                skipped["files without an image's suffix"] += 1
    return sorted(folders), sorted(images)


def walk(
    folder: Path, above: tuple[Path, ...] = (), skipped: Counter | None = None
) -> Iterator[str]:
    """The images at any depth, as sorted paths relative to `folder`. Links are followed."""
    if (real := folder.resolve()) in above or all((folder / name).exists() for name in _RUN_FILES):
        return
    folders, images = contents(folder, skipped)
    yield from images
    for name in folders:
        yield from (f"{name}/{path}" for path in walk(folder / name, (*above, real), skipped))


def check_output(
    path: str | Path, inputs: Iterable[str | Path | None] = (), overwrite: bool = False
) -> None:
    """Refuse to replace one of `inputs`, files or folders, and without `overwrite` anything."""
    if not (real := Path(path).resolve()).exists():
        return
    for source in (Path(name).resolve() for name in inputs if name and Path(name).exists()):
        inside = source in real.parents and real.suffix not in _REPORTS
        if inside or real.samefile(source) or real in source.parents:
            raise InputError(f"{path} is an input, and would be overwritten: choose another name")
    if not (real.is_file() or real.is_dir()):
        raise InputError(f"{path} is a device or a pipe: name a file")
    if not overwrite:
        raise InputError(f"{path} exists: choose another name, or add --overwrite")


@contextmanager
def replacing(path: str | Path, binary: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` only once it is complete. Text is UTF-8."""
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    try:
        with open(partial, "wb") if binary else open(partial, "w", **text) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        for cause in (error, error.__context__):  # torch.save wraps a failed write
            if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
                raise OSError(cause.errno, cause.strerror, str(path)) from None
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_csv(path: str | Path, header: Iterable[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table atomically. A formula gets a leading apostrophe, which `read_csv` removes."""
    runs = re.compile(FORMULA).match
    with replacing(path) as file:
        csv.writer(file).writerows(
            [f"'{cell}" if isinstance(cell, str) and runs(cell) else cell for cell in row]
            for row in chain([header], rows)
        )
