"""The splits of every layout become a data set here, with their classes matched by name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..names import split_name
from ..split import Data, Split
from .classes import gaps, is_signs, ordered

_UNLABELLED = ("unlabelled", "unlabeled", "Unlabelled", "Unlabeled")


def assembled(
    splits: dict[str, Split],
    kind: str,
    source: Path | None,
    unlabelled: str | None = None,
    stored: Sequence[str] = (),
) -> Data:
    """Number the classes, as `stored` if it is given, and set the unlabelled rows aside."""
    train, left_out, tests = splits["train"], Counter[str](), dict[str, Split]()
    for read in dict.fromkeys(read for split in splits.values() for read in split.sources):
        left_out.update(read.left_out)
    clean = () if train.clean_labels is None else train.clean_labels
    names = set(clean).union(*(split.labels for split in splits.values())) - {""}
    marks = {"", *([unlabelled] if unlabelled else _marks(names, train, source, stored))}
    classes = [name for name in train.sources[0].classes if name not in marks]
    classes = list(stored) or classes or ordered(names - marks)
    position = dict.fromkeys(marks, -1) | {name: index for index, name in enumerate(classes)}
    for name in sorted(names - position.keys()):
        if (number := name.lstrip("+0") or "0") not in position:  # a run may know 007 as 7
            raise InputError(f"the training data has changed: the run has no class {name!r}")
        position[name] = position[number]

    def numbers(labels: np.ndarray) -> np.ndarray:
        return np.fromiter(map(position.__getitem__, labels), np.int64, len(labels))

    def numbered(split: Split) -> Split:
        rows = np.arange(len(split)) if split.rows is None else split.rows
        clean = None if split.clean_labels is None else numbers(split.clean_labels)
        return replace(split, labels=numbers(split.labels), clean_labels=clean, rows=rows)

    for name in sorted(splits.keys() - {"train"}, key=lambda n: (n != "test", n == "imagenet", n)):
        split = numbered(splits[name])
        left_out[f"{name} rows without a label"] = int((split.labels < 0).sum())
        if labelled := split.subset(split.labels >= 0):
            tests[name if tests or name == "imagenet" else "test"] = labelled
    train = numbered(train)
    aside, train = train.subset(train.labels < 0) or None, train.subset(train.labels >= 0)
    data = Data(train, classes, kind, tests, aside, source, dict(left_out))
    if not stored:
        _check_classes(data)
    return data


def _marks(names: set[str], train: Split, source: Path | None, stored: Sequence[str]) -> set[str]:
    """The names that mean "unlabelled" if the user has named none. A stored class outranks them."""
    names = names - {*_UNLABELLED}
    if stored or gaps(names) & {"-1"}:
        return {*_UNLABELLED, "-1"}
    if not is_signs(names) or "0" not in names:
        return {*_UNLABELLED}
    if "-1" in train.labels:
        raise InputError(
            f"{source or 'labels'}: beside 0 and 1, the label -1 may be a class or mean that"
            " there is none: add --unlabelled none if it is a class, or else --unlabelled -1"
        )
    return {*_UNLABELLED, "-1"}  # benchmarks hide their test labels in this way


def _check_classes(data: Data) -> None:
    train, source = data.train, data.source or "labels"
    used = np.unique(train.labels)
    if len(used) < 2:
        held = f"one class, {data.classes[used[0]]!r}" if len(used) else "no labelled training rows"
        hint = "; if its folder holds the classes, give that one" * (data.kind == "folder")
        raise InputError(f"{source} has {held}; two or more classes are needed{hint}")
    splits = [part for name in data.classes if (part := split_name(name, within=True))]
    if 2 * len(splits) > len(data.classes) and {"train"} < {*splits}:
        raise InputError(f"{source}: {data.classes[:4]} are splits; give the file of labels")
    if len(used) == len(train) > 100 and not data.tests and data.kind != "folder":
        raise InputError(f"{source}: no two labels are equal, so these look like ids, not classes")
    if not data.kind.startswith("webvision"):  # whose classes are fixed, whatever its lists hold
        known = used if train.clean_labels is None else np.union1d(used, train.clean_labels)
        for name, split in data.tests.items():
            if len(unseen := np.setdiff1d(split.labels, known)):
                raise InputError(
                    f"{source}: the training data has no class {data.classes[unseen[0]]!r}, which"
                    f" the {name} split has; correct those labels, or remove their rows"
                )
