"""Each format's filter drops rows or changes their labels, and passes all else through."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from student_ext.data import Data

from . import arrays, excel, pictures, records, shards, text
from .edits import Changes, Edits, Plan

__all__ = ["Changes", "Plan", "plan_for"]

_WHOLE_SOURCES = {
    "npz": arrays.plan_npz,
    "folder": pictures.plan_folders,
    "animal10n": partial(pictures.plan_folders, mark="_"),
    "food101n": pictures.plan_food101n,
    "clothing1m": pictures.plan_clothing1m,
    "webvision": pictures.plan_webvision,
    "webvision-mini": pictures.plan_webvision,
}
_PATCHES = {
    "csv": text.table_patches,
    "listed": text.table_patches,
    "jsonl": records.line_patches,
    "json": records.document_patches,
}


def plan_for(data: Data, paths: list[Path], changes: Changes) -> Plan:
    """Return how to make the changes in `paths`, which are DATA, or FEATURES and LABELS."""
    plan = Plan()
    if not any(changes):
        return plan
    if data.kind in _WHOLE_SOURCES:
        _WHOLE_SOURCES[data.kind](paths[0], changes, plan)  # type: ignore[operator]
        return plan
    if data.kind == "features":
        features, labels = paths
        if features.suffix.lower() == ".safetensors":
            plan.rewrite(features, partial(arrays.rewrite_safetensors, features, changes))
        else:
            plan.rewrite(features, partial(arrays.rewrite_npy, features, changes, False))
        if labels.suffix.lower() == ".npy":
            plan.rewrite(labels, partial(arrays.rewrite_npy, labels, changes, True))
            return plan
    _plan_tables(changes.by_source(), changes, plan)
    return plan


def _plan_tables(tables: list[Edits], changes: Changes, plan: Plan) -> None:
    if tables[0].source.format == "excel":  # its sheets share one file
        plan.rewrite(tables[0].source.path, partial(excel.rewrite, tables))
        plan.notes.append(excel.NOTE)
        return
    for edits in tables:
        source = edits.source
        if source.format in _PATCHES:
            plan.rewrite(source.path, partial(text.rewrite, edits, _PATCHES[source.format]))
        elif source.format == "tar":
            shards.plan_tar(edits, plan)
        elif source.format == "parquet":
            shards.plan_parquet(edits, changes.samples, plan)
        else:
            from . import arrow

            arrow.plan_saved(edits, plan)
