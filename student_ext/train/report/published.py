"""Published test accuracies, each for the set-up that gave it and for no other.

These are left out, as ours differ: the authors' JNPL, their VGG for ANIMAL-10N, the Self-Filtering
poster, and their asymmetric noise on CIFAR. On CIFAR-10 they flip one class after another, so that
some cats become dogs and then cats again. On CIFAR-100 they flip within runs of five class numbers.
"""

from __future__ import annotations

from dataclasses import asdict, replace

import numpy as np

from student_ext.data import Data, noise
from student_ext.loss import bases
from student_ext.train.defaults import resolve
from student_ext.train.presets import base_of, with_preset
from student_ext.train.settings import Settings

# The Student loss paper's Table 2: means of three runs.
_NOISES = [("symmetric", rate) for rate in (0.2, 0.4, 0.6, 0.8)]
_NOISES += [("asymmetric", rate) for rate in (0.2, 0.3, 0.4)]
_BENCHMARKS = {
    ("mnist", "linear", "ce"): (90.50, 73.48, 50.13, 23.01, 93.02, 87.24, 81.70),
    ("mnist", "student", "ce"): (98.92, 98.75, 97.76, 85.80, 98.83, 96.78, 89.18),
    ("mnist", "linear", "gce"): (98.93, 97.64, 90.85, 63.51, 97.19, 91.49, 83.23),
    ("mnist", "student", "gce"): (98.96, 98.76, 97.59, 84.62, 98.76, 96.31, 89.17),
    ("mnist", "linear", "sce"): (98.96, 97.63, 89.10, 54.53, 98.24, 94.39, 85.69),
    ("mnist", "student", "sce"): (98.81, 98.78, 98.21, 93.80, 98.96, 98.51, 96.52),
    ("mnist", "linear", "apl"): (99.06, 98.01, 92.85, 56.37, 98.59, 96.03, 88.08),
    ("mnist", "student", "apl"): (99.04, 98.78, 98.08, 85.70, 99.03, 98.41, 96.16),
    ("mnist", "linear", "js"): (98.89, 96.95, 93.43, 63.00, 93.07, 87.40, 81.55),
    ("mnist", "student", "js"): (98.84, 98.84, 97.76, 87.99, 98.86, 97.25, 90.07),
    ("cifar10", "linear", "ce"): (77.53, 58.95, 41.89, 42.35),
    ("cifar10", "student", "ce"): (89.92, 86.54, 79.76, 47.84),
    ("cifar10", "linear", "gce"): (89.43, 84.18, 71.75, 48.98),
    ("cifar10", "student", "gce"): (90.01, 86.72, 79.89, 50.43),
    ("cifar10", "linear", "sce"): (87.31, 78.10, 57.76, 37.14),
    ("cifar10", "student", "sce"): (89.38, 86.72, 80.68, 39.96),
    ("cifar10", "linear", "apl"): (89.64, 86.63, 80.65, 39.97),
    ("cifar10", "student", "apl"): (89.42, 86.82, 80.93, 40.87),
    ("cifar10", "linear", "js"): (89.41, 83.45, 76.21, 52.01),
    ("cifar10", "student", "js"): (89.93, 86.73, 80.70, 51.02),
    ("cifar100", "linear", "ce"): (56.87, 40.38, 22.71, 7.51),
    ("cifar100", "student", "ce"): (65.91, 58.69, 46.02, 26.83),
    ("cifar100", "linear", "gce"): (64.99, 56.88, 45.51, 26.12),
    ("cifar100", "student", "gce"): (66.02, 58.61, 46.15, 26.88),
    ("cifar100", "linear", "sce"): (55.73, 39.30, 21.68, 6.90),
    ("cifar100", "student", "sce"): (63.75, 55.37, 43.37, 24.07),
    ("cifar100", "linear", "apl"): (51.06, 41.13, 28.87, 9.57),
    ("cifar100", "student", "apl"): (63.29, 54.70, 40.52, 22.63),
    ("cifar100", "linear", "js"): (64.21, 56.24, 43.26, 22.42),
    ("cifar100", "student", "js"): (64.40, 57.45, 40.43, 23.82),
}

# Its Table 4, on WebVision's own noise.
_REAL = {
    ("webvision", "student", "ce"): 77.68,
    ("webvision", "student", "gce"): 78.72,
    ("webvision", "student", "sce"): 79.04,
}

# The base losses' arguments in the authors' code. Under a linear head, JS's follow `_NOISES`.
_SCE = {"mnist": (0.01, 1), "cifar10": (0.1, 1), "cifar100": (6, 0.1), "webvision": (6, 0.1)}
_GCE = {"mnist": 0.01, "cifar10": 0.01, "cifar100": 0.001, "webvision": 0.001}
_LINEAR_APL = {"mnist": (1, 100), "cifar10": (1, 1), "cifar100": (10, 1)}
_LINEAR_JS: dict[str, tuple] = dict.fromkeys(
    ("mnist", "cifar10"), (0.7, 0.7, 0.9, 0.9, 0.3, 0.3, 0.3)
)
_LINEAR_JS["cifar100"] = (0.1, 0.3, 0.5, 0.3)

# Samples, classes, and the largest class, which tells MNIST from its look-alikes.
_SIZES = {
    "mnist": (60_000, 10, 6742),
    "cifar10": (50_000, 10, 5000),
    "cifar100": (50_000, 100, 500),
}
# These leave the set-up as it is.
_FREE = (
    "data", "dataset", "dataset_download", "test_data", "seed", "backend", "amp", "val_interval",
    "audit_passes",
)  # fmt: skip


def published(settings: Settings, data: Data, ranks: int = 1) -> float | None:
    """The paper's figure for a run with these resolved settings, if it has one."""
    preset, head = settings.preset, settings.head
    key = preset, head, settings.base.partition(":")[0]
    kind, rate = noise.parse(settings.noise)
    column = (kind.removesuffix(f"-{preset}"), rate)
    figures = dict(zip(_NOISES, _BENCHMARKS.get(key, ()), strict=False))
    figure = figures.get(column) if rate else _REAL.get(key)
    if figure is None or ranks > 1 or not _is_their_data(preset, data):
        return None
    given = {"preset": preset, "head": head, "base": settings.base, "noise": settings.noise}
    theirs = resolve(with_preset(given), data)
    free = {field: value for field, value in asdict(theirs).items() if field in _FREE}
    form = "bounded" if head == "student" else "linear"
    base = bases.resolve(base_of(settings), len(data.classes), form)
    same = replace(settings, **free) == theirs and base == _their_base(*key, column)
    return figure if same else None


def _is_their_data(preset: str, data: Data) -> bool:
    if preset == "webvision":
        return data.kind == "webvision-mini" and len(data.train) == 65_944
    truth = data.train.clean_labels
    assert truth is not None  # noise was added
    return (len(truth), len(data.classes), np.bincount(truth).max()) == _SIZES[preset]


def _their_base(preset: str, head: str, name: str, column: tuple[str, float]) -> bases.Base:
    ours = head == "student"
    if name == "gce":
        return bases.GCE(_GCE[preset] if ours else 0.7)
    if name == "sce":
        return bases.SCE(*_SCE[preset])
    if name == "apl":
        return bases.APL(*((1, 10) if ours else _LINEAR_APL[preset]))
    if name == "js":
        return bases.JS(0.1 if ours else _LINEAR_JS[preset][_NOISES.index(column)])
    return bases.CE()
