"""Archives, and a user's own features, keep each array's type, layout and compression."""

from __future__ import annotations

import re
import shutil
import zipfile
from copy import copy
from functools import partial
from pathlib import Path

import numpy as np

from student_ext.data import InputError

from ...identity import array_header
from ..verdicts import DROP
from .edits import Changes, Plan

_OTHER_SPLIT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")


def plan_npz(path: Path, changes: Changes, plan: Plan) -> None:
    """Filter each array that has a row for every training sample, such as `ids` or `weights`."""
    dropping, names = (changes.labels == DROP).any(), []
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if not name.endswith(".npy") or _OTHER_SPLIT.search(name.lower()):
                continue
            shape, dtype = array_header(archive, name)
            if shape[:1] == changes.labels.shape and (dropping or name.lower() == "y_train.npy"):
                if dtype.hasobject:
                    raise InputError(
                        f"{path}: {name} holds pickled objects, whose rows cannot be dropped"
                        " safely; save it with .astype(str)"
                    )
                names.append(name)
    plan.notes.append(f"arrays that changed: {', '.join(name[:-4] for name in names)}")
    plan.rewrite(path, partial(_rewrite_npz, path, names, changes))


def _rewrite_npz(path: Path, names: list[str], changes: Changes, target: Path) -> None:
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        for entry in old.infolist():
            with old.open(entry) as stored, new.open(copy(entry), "w", force_zip64=True) as file:
                if entry.filename in names:
                    labels = entry.filename.lower() == "y_train.npy"
                    np.save(file, _filtered(np.lib.format.read_array(stored), changes, labels))
                else:
                    shutil.copyfileobj(stored, file)


def rewrite_npy(path: Path, changes: Changes, labels: bool, target: Path) -> None:
    with open(target, "wb") as file:
        np.save(file, _filtered(np.load(path, "r"), changes, labels))


def rewrite_safetensors(path: Path, changes: Changes, target: Path) -> None:
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    kept = torch.from_numpy(changes.labels != DROP)
    with safe_open(path, "pt") as file:
        names = file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
        rows = {n: tensor[kept] for n, tensor in tensors.items() if tensor.shape[:1] == kept.shape}
        save_file(tensors | rows, target, file.metadata())


def _filtered(array: np.ndarray, changes: Changes, labels: bool) -> np.ndarray:
    """A new label is copied from a sample that has it, be it a number, a name or a one-hot row."""
    rows = np.arange(len(array))
    if labels:
        examples = changes.examples()
        for row, label in changes:
            rows[row] = examples.get(label, row)
    kept = array[rows[changes.labels != DROP]]
    return np.asfortranarray(kept) if np.isfortran(array) else kept
