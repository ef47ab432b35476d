"""This module writes the cleaned copy, with a record of the changes and a summary."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import numpy as np

from student_ext.data import Data, Split, write_csv
from student_ext.data.files import nearby

from . import exports
from .copying import copy_file, copy_folder, listing
from .destination import Destination, check_free, destination, staged
from .filters import Changes, Plan, plan_for
from .policy import Outcome, Policy, decide
from .verdicts import DROP, Verdicts

_RECORD = ("id", "action", "given_label", "new_label", "reason", "new_path")
_GONE = "the sample is gone or has changed"
_NAMED = 20  # classes or samples in a line of the summary


class Cleaning:
    """A cleaning checks its output at once, so that a refusal comes before the work.

    `paths` are DATA, or FEATURES and LABELS. `output` is a new folder or file.
    """

    def __init__(self, data: Data, paths: list[Path], output: Path) -> None:
        self.data, self.paths = data, paths
        self.place = destination(data, paths, output)
        self._files = listing(paths[0], output) if paths[0].is_dir() else []
        check_free(self.place)

    def write(self, samples: Split, verdicts: Verdicts, policy: Policy) -> str:
        """Write the copy and the record, and return a summary. Test splits stay as they are."""
        data, place, outcome = self.data, self.place, decide(verdicts, policy)
        changes = Changes(samples, outcome.labels, data.classes)
        plan = Plan() if place.export else plan_for(data, self.paths, changes)
        names, rows = [*data.classes, "", ""], []
        for row, label in changes:
            action, given = "drop" if label == DROP else "relabel", names[samples.labels[row]]
            reason, path = outcome.reasons[row], plan.new_paths.get(row, "")
            rows.append((str(samples.ids[row]), action, given, names[label], reason, path))
        skipped = [(name, "skip", label, "", _GONE, "") for name, label in verdicts.skipped]
        with staged(place) as stage:
            self._copy(changes, plan, stage)
            write_csv(stage / place.record, _RECORD, rows + skipped)
        counts = Counter(f"{action} ({reason})" for _, action, _, _, reason, _ in rows)
        return _summary(outcome, counts, [name for name, _ in verdicts.skipped], plan, place)

    def _copy(self, changes: Changes, plan: Plan, stage: Path) -> None:
        data, place = self.data, self.place
        if place.export == ".csv":
            exports.write_list(data, changes, stage / place.names[0], place.folder)
        elif place.export == ".npz":
            exports.write_npz(data, changes, stage / place.names[0])
        elif not place.names:
            copy_folder(self.paths[0], self._files, plan, stage)
        else:
            for path, name in zip(self.paths, place.names, strict=True):
                copy_file(path, plan, stage / name)
            _link_pictures(changes.samples, place.data[0], plan, stage)


def _link_pictures(samples: Split, table: Path, plan: Plan, stage: Path) -> None:
    """A table's paths are cells like any other, so a link leads its copy to the pictures."""
    source, folder = samples.sources[0], None
    if samples.path(0) and not Path(str(samples.ids[0])).is_absolute():
        folder = samples.root
    if source.format == "parquet":
        from .filters.arrow import picture_folder

        folder = picture_folder(source, folder)
    searched = nearby(table)[:-1]  # all but the current folder, which may be another next time
    if folder and folder.resolve() not in map(Path.resolve, searched):
        (stage / table.stem).symlink_to(folder.resolve(), target_is_directory=True)
        plan.notes.append(f"the paths lead from {table.with_suffix('')}, a link to {folder}")


def _summary(
    outcome: Outcome, counts: Counter[str], skipped: list[str], plan: Plan, place: Destination
) -> str:
    notes = [f"{change}: {n:,}" for change, n in sorted(counts.items())]
    named = {
        "unchanged, as the flags would empty them (see --allow-empty-classes)": outcome.spared,
        f"skip ({_GONE})": skipped,
    }
    for note, names in named.items():
        if names:
            more = f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
            notes.append(f"{note}: {', '.join(names[:_NAMED])}{more}")
    kept = f"Kept {np.sum(outcome.labels != DROP):,} of {len(outcome.labels):,} training samples"
    return "\n".join(
        [
            "\n  ".join([kept, *notes, *plan.notes]),
            f"Data:   {' '.join(map(str, place.data))}",
            f"Record: {place.folder / place.record}",
        ]
    )
