"""To audit a data set, its pictures or texts first go through a pretrained encoder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from student_ext.data import Data, InputError, Split
from student_ext.encoders import Encoder, embed, encoder_for

from .duplicates import Known
from .embeddings import EPOCHS, Progress, audit_rows, chosen_device, scaled
from .issues import LabelIssues
from .rows import Rows
from .samples import pooled

_NAMED = 5  # unreadable pictures
_GAPS = {"b": False, "i": -1, "f": np.nan, "O": None}  # by the kind of an array's type


def audit_data(
    data: Data,
    *,
    encoder: str | None = None,
    img_size: int | None = None,
    cache: bool = True,
    epochs: int = EPOCHS,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress = iter,
    log: Callable[[str], object] = print,
) -> tuple[LabelIssues, Split]:
    """Return the issues of the training samples, and those samples with the unlabelled ones."""
    samples, device = pooled(data), chosen_device(device)
    if samples.texts is None and not samples.has_images:
        if encoder or img_size:
            raise InputError("these samples are feature vectors already, and need no encoder")
        rows = scaled(samples, data.source or "features", device)
        train, tests = Known(samples, rows), {}
        for name, split in data.tests.items():
            tests[name] = Known(split, replace(rows, x=np.asarray(split.array)))
        return audit_rows(train, tests, data.classes, epochs, seed, progress), samples

    model = encoder_for(samples, encoder, img_size).to(device)
    log(f"  encoder: {model.name}" + (f" at {model.size} px" if samples.has_images else ""))
    usable, x, thumbnails, unreadable = _embed_readable(model, samples, cache)
    if unreadable:
        causes = list(unreadable.values())[:_NAMED] + ["..."] * (len(unreadable) > _NAMED)
        log("\n  ".join([f"Cannot read {len(unreadable):,} of the pictures:", *causes]))
    readable = ~np.isin(np.arange(len(samples)), list(unreadable))
    if len(np.unique(usable.labels[usable.labels >= 0])) < 2:
        raise InputError(f"{data.source}: fewer than two classes have a readable picture")
    if not np.isfinite(x).all():
        raise InputError(f"the encoder {model.name} gives NaN or infinity")
    spread = x.var(0).mean() ** 0.5
    if spread <= 1e-4 * np.abs(x[0]).mean():  # a batch's size changes the last digits
        raise InputError(f"{data.source}: every sample is the same, so no label can be judged")
    rows = Rows(x, x.mean(0, float), np.full(x.shape[1], spread), device)
    train, tests = Known(usable, rows, thumbnails), {}
    for name, split in data.tests.items():
        log(f"Looking for copies of training samples in the {name} split")
        test, features, small, _ = _embed_readable(model, split, cache)
        tests[name] = Known(test, replace(rows, x=features), small)
    issues = audit_rows(train, tests, data.classes, epochs, seed, progress)
    return _with_unreadable(issues, samples, readable) if unreadable else issues, samples


def _embed_readable(
    model: Encoder, split: Split, cache: bool
) -> tuple[Split, np.ndarray, np.ndarray, dict[int, str]]:
    """Return the readable samples, their embeddings and thumbnails, and the others' faults."""
    x, unreadable, _, thumbnails = embed(model, split, whole=True, cache=cache)
    if not unreadable:  # which saves a copy
        return split, x, thumbnails, {}
    readable = np.delete(np.arange(len(split)), list(unreadable))
    return split.subset(readable), x[readable], thumbnails[readable], unreadable


def _with_unreadable(issues: LabelIssues, samples: Split, readable: np.ndarray) -> LabelIssues:
    fields: dict = {}
    for name, values in vars(issues).items():
        if isinstance(values, np.ndarray) and name != "ids":
            fields[name] = np.full(len(samples), _GAPS[values.dtype.kind], values.dtype)
            fields[name][readable] = values
    fields |= {"ids": samples.ids, "given_label": samples.labels, "is_unreadable": ~readable}
    return replace(issues, **fields)
