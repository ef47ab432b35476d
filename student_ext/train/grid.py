"""Runs over every combination of some settings, and their table."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from student_ext.data import InputError, write_csv
from student_ext.progress import console

from .presets import with_preset
from .run import split_flags, train
from .settings import AXES, Runtime, flag
from .storage import rundir

_MARKER = "grid.json"
_UNUSED = {
    "linear": ("form", "robustness", "margin", "center_weight"),
    "gaussian": ("form", "robustness"),
}


def combinations(axes: dict[str, list]) -> dict[str, dict[str, Any]]:
    """Each run's directory and settings. A head is run once for the settings that it lacks."""
    runs = {}
    for values in product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        point = {k: v for k, v in point.items() if k not in _UNUSED.get(point.get("head", ""), ())}
        name = ",".join(f"{key}={value}" for key, value in point.items())
        runs[name.replace(":", "_") or "run"] = point
    return runs


def run_grid(given: dict[str, Any], output: Path, runtime: Runtime) -> pd.DataFrame | None:
    """`given` holds a list for each of its `AXES`. Rank 0 returns the table."""
    shared, runtime = split_flags({k: v for k, v in given.items() if k not in AXES}, runtime)
    runs = combinations({key: given[key] for key in AXES if key in given})
    for point in runs.values():  # a typing error in the last run should not wait for the others
        with_preset(shared | point)
    with rundir.claimed(output, _MARKER, runtime) as world:
        world.on_main(lambda: _record(shared, output))
        for number, (name, point) in enumerate(runs.items(), 1):
            if world.on_main((output / name / rundir.METRICS).exists):
                continue
            if world.main:
                console().print(f"run {number} of {len(runs)}: {name}")
            train(shared | point, output / name, replace(runtime, resume=True))
        if not world.main:
            return None
        table = _table({output / name: point for name, point in runs.items()})
        write_csv(output / "results.csv", table, table.astype(object).fillna("").values.tolist())
        return table


def _record(shared: dict[str, Any], output: Path) -> None:
    path = output / _MARKER
    stored = rundir.read_json(path) if path.exists() else shared
    changed = [flag(key) for key in stored | shared if stored.get(key) != shared.get(key)]
    if changed:
        raise InputError(f"{output} was run with another {', '.join(changed)}; see {path}")
    rundir.write_json(path, shared)


def _table(runs: dict[Path, dict[str, Any]]) -> pd.DataFrame:
    shown = [key for key in AXES if key != "seed" and any(key in point for point in runs.values())]
    rows = []
    for directory, point in runs.items():
        head = rundir.read_json(directory / rundir.SETTINGS)["head"]
        metrics = rundir.read_json(directory / rundir.METRICS)
        accuracy = metrics["test_accuracy"]
        if accuracy is None:
            accuracy = metrics.get("held_out_accuracy")
        row = {key: str(point.get(key, "")) for key in shown} or {"head": head}
        rows.append(row | {"accuracy": accuracy, "published": metrics.get("published")})
    frame = pd.DataFrame(rows).astype({"accuracy": float, "published": float})
    return frame.groupby(shown or ["head"], sort=False, as_index=False).agg(
        runs=("accuracy", "size"),
        mean=("accuracy", "mean"),
        std=("accuracy", "std"),
        published=("published", "first"),
    )
