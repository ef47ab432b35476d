"""Which column of a table holds what."""

import re
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import is_image_name
from ..names import ID_COLUMNS, LABEL_COLUMNS, PATH_COLUMNS, flagged_split, plain, split_name
from ..options import Options

ROLES = ("label", "path", "text", "id", "split")
_ROW_NAMES = re.compile(r"|Unnamed: 0(\.\d+)?|\.\.\.1")  # as pandas and R save theirs, and again


def choose_columns(
    source: Path,
    frame: Any,
    options: Options,
    samples: bool,
    labelled: bool,
    usual: Options,
    pictures: list[str],
) -> dict[str, str]:
    """Each role's column: the one that a flag names, else the only one that it can be.

    `pictures` are the columns that hold pictures themselves, and not their paths.
    """
    left, found = list(frame.columns), dict[str, str]()
    top = {name: list(filter(None, frame.iloc[:200, i])) for i, name in enumerate(left)}

    def called(*names: str) -> list[str]:
        return next(filter(None, ([n for n in left if plain(n) == name] for name in names)), [])

    def holding(test: Any) -> list[str]:
        return [n for n in left if 2 * sum(map(bool, map(test, top[n]))) > len(top[n])]

    def take(role: str, candidates: list[str], needed: bool = False) -> None:
        if role not in found and (candidates or needed):
            if len(candidates) != 1 or left.count(candidates[0]) > 1:
                name = options.get(f"{role}_column")
                cause = f"is named {name!r}" if name else f"is plainly that of the {role}s"
                flags = "--text-column or --path-column" if role == "text" else f"--{role}-column"
                names = ", ".join(map(repr, frame.columns[:20]))
                raise InputError(f"{source}: no one column {cause}; give {flags} one of {names}")
            left.remove(found.setdefault(role, candidates[0]))

    for role in ROLES:
        if (name := options.get(f"{role}_column")) and (role, name) != ("split", "none"):
            take(role, [name] if name in left else called(plain(name)), needed=True)
    for role in ("text", "path", "id"):
        if (name := usual.get(f"{role}_column")) and (
            role == "id" or not {"text", "path"} & {*found}
        ):
            take(role, called(plain(name)))
    take("path", [] if "text" in found else pictures)
    left[:] = [name for name in left if name not in pictures]
    if found.get("path") in pictures:  # a file name or a caption beside them is no label
        left[:] = [name for name in left if name not in holding(is_image_name) + called("text")]
    take("label", called(*LABEL_COLUMNS))
    take("id", [name for name in called(*ID_COLUMNS) if name not in holding(is_image_name)])
    if "text" not in found:
        paths = holding(is_image_name)
        take("path", [name for name in called(*PATH_COLUMNS) if name in paths] or paths)
    if "path" not in found:
        take("text", called("text", "sentence"))
        take("path", [] if "text" in found else called(*PATH_COLUMNS))
    if options.get("split_column") != "none":
        # Beside "bus", "train" is a class. A column such as is_valid may mean a split, or not.
        held = {
            n: {split_name(c) for c in frame[[n]].iloc[:, 0].unique() if c}
            for n in left
            if len({*top[n]}) < 9
        }
        classes = [{None}, set()] + [{"train", None}] * ("label" not in found)
        take("split", called("split", "partition") or [n for n in held if held[n] not in classes])
        take("split", [], samples and any(map(flagged_split, left)))
    index = [name for name in left if _ROW_NAMES.fullmatch(name)]
    take("id", [] if "path" in found else index[:1])
    left[:] = [name for name in left if name not in index]
    take("text", [], needed=samples and "path" not in found)
    if len(left) + ("label" in found) == 2 and not found.keys() & {"path", "text", "id"}:
        take("id", [name for name in left if frame[name].is_unique][:1])
    if labelled:
        take("label", left, needed=True)
    return {role: found[role] for role in ROLES if role in found}
