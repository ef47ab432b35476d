"""An audit prints the `clean` command that reads the same data in the same way."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from student_ext.data import COLUMN_OPTIONS

OPTIONS = ("dataset", "labels", "images", *COLUMN_OPTIONS)  # they say how to read the data


def source_arguments(paths: Sequence[str | Path | None], options: Mapping[str, Any]) -> list[str]:
    """Return the arguments that name this data from any folder."""
    arguments = [str(Path(path).absolute()) for path in paths if path]
    for name in filter(options.get, OPTIONS):
        value = str(options[name])
        file = value.rsplit(":", 1)[0]  # CIFAR-N's labels are FILE:SET
        if name == "images" or (name == "labels" and Path(file).is_file()):
            value = str(Path(value).absolute())
        arguments.append(f"--{name.replace('_', '-')}={value}")
    return arguments


def clean_command(source: Sequence[str], tables: Sequence[Path]) -> str:
    """Return the command that applies `tables`. Its output goes beside them, outside the data."""
    paths = [argument for argument in source if not argument.startswith("--")] or ["DATA"]
    data, folder = Path(paths[0]).resolve(), tables[0].resolve().parent
    output = (data.parent if folder.is_relative_to(data) else folder) / f"{data.stem}-cleaned"
    files = [str(table.absolute()) for table in tables]
    options = source[len(paths) :]
    return shlex.join(["student-ext", "clean", *paths, *files, *options, "--output", str(output)])
