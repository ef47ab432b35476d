"""The source's files are listed, and then copied as a plan says."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from student_ext.data import InputError
from student_ext.progress import counted

from .filters import Plan


def listing(folder: Path, output: Path) -> list[str]:
    """Return every file and empty folder under `folder`, where `output` must not lie.

    Links are followed, as they are when the data is read.
    """
    around = {output.resolve(), *output.resolve().parents}

    def walk(path: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
        if (real := path.resolve()) in above:
            return
        if real in around:
            raise InputError(
                f"{output} lies within {path}, which is never changed: name another place"
            )
        with os.scandir(path) as entries:
            found = sorted((entry.name, entry.is_dir()) for entry in entries)
        if prefix and not found:
            yield prefix
        for name, is_folder in found:
            if is_folder:
                yield from walk(path / name, f"{prefix}{name}/", (*above, real))
            else:
                yield prefix + name

    return list(walk(folder, "", ()))


def copy_folder(folder: Path, names: list[str], plan: Plan, target: Path) -> None:
    made = set[str]()
    for name in map(names.__getitem__, counted(range(len(names)), "Copying")):
        path = os.path.join(folder, name)
        if (new := plan.moves.get(os.path.abspath(path), name)) is None:
            continue
        if (parent := os.path.dirname(new)) not in made:
            made.add(parent)
            (target / parent).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            copy_file(path, plan, os.path.join(target, new))


def copy_file(path: str | Path, plan: Plan, target: str | Path) -> None:
    if writer := plan.writers.get(os.path.abspath(path)):
        writer(Path(target))
    else:  # a broken link stays one
        shutil.copy2(path, target, follow_symlinks=os.path.exists(path))
