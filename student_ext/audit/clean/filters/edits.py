"""Changes to samples become edits in files, and then a plan by which the files are copied."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from student_ext.data import InputError, Source, Split

from ..verdicts import DROP


class Label(NamedTuple):
    """A new label comes with a sample that has it, whose cell shows how the source spells it."""

    name: str
    source: Source
    place: Any


@dataclass
class Edits:
    """These are the changes in one file or sheet, by the places that `Source` describes."""

    source: Source
    dropped: set[Any] = field(default_factory=set)
    relabelled: dict[Any, Label] = field(default_factory=dict)

    @property
    def column(self) -> str:
        return self.source.columns["label"]


@dataclass(frozen=True)
class Changes:
    """`labels` holds the label that each training sample is to have, or DROP."""

    samples: Split
    labels: np.ndarray
    classes: list[str]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Yield the position and the new label of each sample that changes."""
        rows = np.flatnonzero(self.labels != self.samples.labels)
        return zip(rows.tolist(), self.labels[rows].tolist(), strict=True)

    def examples(self) -> dict[int, int]:
        """Return the position of a sample of each class to which another sample moves."""
        labels, firsts = np.unique(self.samples.labels, return_index=True)
        found = dict(zip(labels.tolist(), firsts.tolist(), strict=True))
        if lacking := {label for _, label in self} - {DROP} - found.keys():
            name = self.classes[min(lacking)]
            raise InputError(f"no training sample has the label {name!r}, so none can move to it")
        return found

    def by_source(self) -> list[Edits]:
        examples, edits = self.examples(), dict[Source, Edits]()
        for row, label in self:
            source, place = self.samples.origin(row)
            own = edits.setdefault(source, Edits(source))
            if label == DROP:
                own.dropped.add(place)
            else:
                example = self.samples.origin(examples[label])
                own.relabelled[place] = Label(self.classes[label], *example)
        return list(edits.values())


Writer = Callable[[Path], object]  # writes a file's changed copy to the path that it is given


class Plan:
    """A plan names the files that change. Every other file is copied byte for byte."""

    def __init__(self) -> None:
        self.writers: dict[str, Writer] = {}
        self.moves: dict[str, str | None] = {}  # to a path within the source, or None for nowhere
        self.new_paths: dict[int, str] = {}  # by position, for the record of changes
        self.notes: list[str] = []  # for the summary

    def rewrite(self, path: Path, writer: Writer) -> None:
        self.writers[os.path.abspath(path)] = writer

    def move(self, path: Path, to: str | None) -> None:
        self.moves[os.path.abspath(path)] = to

    def omit(self, path: Path) -> None:
        self.move(path, None)
