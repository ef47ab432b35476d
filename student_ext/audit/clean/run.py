"""A copy of a data set with an audit's changes made, and a record of them."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from student_ext.data import Data, InputError, write_csv

from ..samples import pooled
from . import writers
from .policy import Policy, decide
from .verdicts import DROP, Verdicts

_RECORD = ("id", "action", "given_label", "new_label", "reason", "new_path")
_GONE = "the sample is gone or has changed"
_NAMED = 20  # classes or samples in a line of the summary


@dataclass(frozen=True)
class Cleaned:
    data: Path  # what to train on
    record: Path
    summary: str


def clean(data: Data, verdicts: Verdicts, output: Path, policy: Policy) -> Cleaned:
    """`output` is a new folder, or the .csv or .npz file to write. Test splits stay as they are."""
    folder, name, record = _destination(data, output)
    samples = pooled(data)
    outcome = decide(verdicts, policy)
    labels, reasons = outcome.labels, outcome.reasons
    with _staging(folder) as stage:
        changed, paths = replace(samples, labels=labels), {}
        if name.lower().endswith(".csv"):
            writers.write_list(data, changed, stage / name, folder)
        elif name:
            writers.write_npz(data, changed, stage / name)
        else:
            paths = writers.write_folders(data, samples.labels, changed, stage)
        names, rows = [*data.classes, "", ""], []
        for row in sorted({*np.flatnonzero(labels != samples.labels).tolist(), *paths}):
            old, new = samples.labels[row], labels[row]
            action = "drop" if new == DROP else "rename" if new == old else "relabel"
            reason = "the name was taken" if new == old else reasons[row]
            rows.append(
                (str(samples.ids[row]), action, names[old], names[new], reason, paths.get(row, ""))
            )
        skipped = [(name, "skip", label, "", _GONE, "") for name, label in verdicts.skipped]
        write_csv(stage / record, _RECORD, rows + skipped)

    lines = [f"Kept {np.sum(labels != DROP):,} of {len(labels):,} training samples"]
    counts = Counter((action, reason) for _, action, _, _, reason, _ in rows)
    lines += [f"  {action} ({reason}): {n:,}" for (action, reason), n in sorted(counts.items())]
    notes = {
        "unchanged, as the flags would empty them (see --allow-empty-classes)": outcome.spared,
        f"skip ({_GONE})": [name for name, _ in verdicts.skipped],
    }
    for note, names in notes.items():
        if names:
            more = f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
            lines.append(f"  {note}: {', '.join(names[:_NAMED])}{more}")
    return Cleaned(folder / name, folder / record, "\n".join(lines))


def _destination(data: Data, output: Path) -> tuple[Path, str, str]:
    """The folder to write in, the data's name there (none for class folders), and the record's."""
    source, train = data.source or Path("data"), data.train
    if source.resolve() in (output.resolve(), *output.resolve().parents):
        raise InputError(
            f"{output} lies within {source}, which is never changed: name another place"
        )
    usual = (
        ".csv"
        if "label" in data.columns and (train.path(0) or train.texts) and data.kind != "features"
        else ".npz"
        if train.array is not None
        else ""
    )
    if (suffix := output.suffix.lower()) in (".csv", ".npz"):
        listed = train.path(0) or data.kind == "features"
        if suffix != usual and not (suffix == ".csv" and listed):
            raise InputError(f"{output}: {data.kind} data has no {suffix} form; name a folder")
        record = output.with_suffix(".changes.csv")
        for target in filter(os.path.lexists, (output, record)):
            raise InputError(f"{target} exists, and nothing is overwritten: choose another name")
        return output.parent, output.name, record.name
    if os.path.lexists(output) and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} exists, and nothing is overwritten: choose another name")
    return output, usual and f"data{usual}", "changes.csv"


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """A hidden folder, whose content moves up into `folder` once it is complete."""
    made = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(".partial", ".", folder))
    try:
        yield stage
        for entry in list(stage.iterdir()):
            entry.rename(folder / entry.name)
    finally:
        shutil.rmtree(stage)
        if made:
            with suppress(OSError):
                folder.rmdir()  # only if it is empty
