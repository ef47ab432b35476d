"""The one check of classes and splits, for every layout."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..errors import InputError
from ..names import split_name
from ..split import Data, Source, Split, renumbered
from .classes import gaps, is_signs

_UNLABELLED = ("unlabelled", "unlabeled", "Unlabelled", "Unlabeled")


def checked(data: Data, unlabelled: str | None = None, stored: Sequence[str] = ()) -> Data:
    """`data` with its unlabelled rows set aside, under the `stored` classes if there are any."""
    marks = {unlabelled} if unlabelled else _marks(data, stored)
    classes = list(stored) or [name for name in data.classes if name not in marks]
    position = dict.fromkeys(marks, -1) | {name: index for index, name in enumerate(classes)}
    # A stored run may know the class 007 as 7.
    names = [n if n in position else n.lstrip("+0") or "0" for n in data.classes]
    if unknown := [name for name in names if name not in position]:
        raise InputError(f"the training data has changed: the run has no class {unknown[0]!r}")

    def complete(split: Split) -> Split:
        rows = np.arange(len(split)) if split.rows is None else split.rows
        sources = split.sources or (Source(split.root, data.kind),)
        return replace(renumbered(split, names, position), rows=rows, sources=sources)

    train, tests, left_out = complete(data.train), dict[str, Split](), dict(data.left_out)
    for name in sorted(data.tests, key=lambda n: (n != "test", n == "imagenet", n)):
        split = complete(data.tests[name])
        left_out[f"{name} rows without a label"] = int((split.labels < 0).sum())
        if (split.labels >= 0).any():
            tests[name if tests or name == "imagenet" else "test"] = split.subset(split.labels >= 0)
    aside, train = train.subset(train.labels < 0) or None, train.subset(train.labels >= 0)
    data = replace(data, train=train, classes=classes, tests=tests, left_out=left_out)
    if not stored:
        _check_classes(data)
    return replace(data, unlabelled=aside)


def _marks(data: Data, stored: Sequence[str]) -> set[str]:
    """The names that mean "unlabelled" if the user has named none. A stored class outranks them."""
    names = {*data.classes} - {*_UNLABELLED}
    if stored or gaps(names) & {"-1"}:
        return {*_UNLABELLED, "-1"}
    if not is_signs(names) or "0" not in names:
        return {*_UNLABELLED}
    if data.classes.index("-1") in data.train.labels:
        raise InputError(
            f"{data.source or 'labels'}: beside 0 and 1, the label -1 may be a class or mean that"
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
