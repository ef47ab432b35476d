"""In folders of pictures, the labels are in the paths, or in a published data set's lists."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from student_ext.data.published.web import clothing1m_lists

from ..verdicts import DROP
from .edits import Changes, Plan


def plan_folders(source: Path, changes: Changes, plan: Plan, mark: str = "/") -> dict[int, str]:
    """Drop and move pictures whose paths start with their label and `mark`. Return the new ids."""
    samples, examples, ids = changes.samples, changes.examples(), dict[int, str]()
    within, taken = Path(os.path.relpath(samples.root, source)), set[str]()
    for row, label in changes:
        old = str(samples.ids[row])
        if label == DROP:
            plan.omit(samples.root / old)
            continue
        new = str(samples.ids[examples[label]]).partition(mark)[0] + mark + old.partition(mark)[2]
        stem, suffix = os.path.splitext(new)
        numbers = count(2)
        while new.casefold() in taken or os.path.lexists(samples.root / new):
            new = f"{stem}-{next(numbers)}{suffix}"
        taken.add(new.casefold())
        ids[row], plan.new_paths[row] = new, (within / new).as_posix()
        plan.move(samples.root / old, plan.new_paths[row])
    return ids


def plan_food101n(source: Path, changes: Changes, plan: Plan) -> None:
    moved = plan_folders(source, changes, plan)
    lines = {str(changes.samples.ids[row]): moved.get(row) for row, _ in changes}
    path = source / "meta" / "imagelist.tsv"
    plan.rewrite(path, partial(_rewrite_list, path, lambda line: lines.get(line, line)))


def plan_webvision(source: Path, changes: Changes, plan: Plan) -> None:
    """Edit every training list, as train_filelist_all.txt repeats the others."""
    for path in (source / "info").glob("train_filelist*.txt"):
        plan.rewrite(path, partial(_rewrite_list, path, _editor(changes)))


def plan_clothing1m(source: Path, changes: Changes, plan: Plan) -> None:
    """A dropped picture goes from the training list only, as a clean split may have it too."""
    lists = clothing1m_lists(source)
    new = {str(changes.samples.ids[row]): label for row, label in changes}

    def listed(key: str) -> str | None:
        return None if new.get(key) == DROP else key

    def labelled(line: str) -> str:
        key = line.rsplit(None, 1)[0]
        return line if new.get(key, DROP) == DROP else f"{key} {new[key]}"

    for name, edit in (("noisy_train_key_list.txt", listed), ("noisy_label_kv.txt", labelled)):
        plan.rewrite(lists / name, partial(_rewrite_list, lists / name, edit))


def _editor(changes: Changes) -> Callable[[str], str | None]:
    """Return the edit for lines of a path and a class number. A path may be listed twice."""
    samples = changes.samples
    changed = {str(samples.ids[row]) for row, _ in changes}
    waiting = defaultdict(list)
    for path, old, new in zip(map(str, samples.ids), samples.labels, changes.labels, strict=True):
        if path in changed:
            waiting[path, old].append(new)

    def edit(line: str) -> str | None:
        path, number = line.rsplit(None, 1)
        if not (labels := waiting.get((path, int(number)))):
            return line
        return None if (label := labels.pop(0)) == DROP else f"{line.removesuffix(number)}{label}"

    return edit


def _rewrite_list(path: Path, edit: Callable[[str], str | None], target: Path) -> None:
    """Pass each line through `edit`, which returns None to drop it."""
    text: dict = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
    with open(path, **text) as old, open(target, "w", **text) as new:
        for line in old:
            cells = line.lstrip("\ufeff").strip()
            if (edited := edit(cells) if cells else cells) is not None:
                new.write(line.replace(cells, edited, 1))
