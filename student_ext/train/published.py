"""Published test accuracies, for the grid to print beside its own."""

from __future__ import annotations

from student_ext.data import noise

from .settings import Settings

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
    ("mnist", "linear", "jnpl"): (97.77, 91.24, 64.55, 27.96, 97.53, 89.19, 80.87),
    ("mnist", "student", "jnpl"): (98.88, 98.30, 91.05, 50.26, 97.92, 93.15, 83.49),
    ("mnist", "linear", "js"): (98.89, 96.95, 93.43, 63.00, 93.07, 87.40, 81.55),
    ("mnist", "student", "js"): (98.84, 98.84, 97.76, 87.99, 98.86, 97.25, 90.07),
    ("cifar10", "linear", "ce"): (77.53, 58.95, 41.89, 42.35, 85.39, 81.25, 76.35),
    ("cifar10", "student", "ce"): (89.92, 86.54, 79.76, 47.84, 88.53, 83.60, 76.66),
    ("cifar10", "linear", "gce"): (89.43, 84.18, 71.75, 48.98, 87.58, 81.50, 75.38),
    ("cifar10", "student", "gce"): (90.01, 86.72, 79.89, 50.43, 88.68, 83.88, 77.10),
    ("cifar10", "linear", "sce"): (87.31, 78.10, 57.76, 37.14, 86.37, 81.08, 75.63),
    ("cifar10", "student", "sce"): (89.38, 86.72, 80.68, 39.96, 89.27, 86.72, 80.38),
    ("cifar10", "linear", "apl"): (89.64, 86.63, 80.65, 39.97, 89.13, 85.66, 79.24),
    ("cifar10", "student", "apl"): (89.42, 86.82, 80.93, 40.87, 89.28, 86.29, 79.99),
    ("cifar10", "linear", "jnpl"): (83.09, 74.18, 53.47, 36.51, 87.35, 83.12, 77.29),
    ("cifar10", "student", "jnpl"): (87.62, 83.46, 74.44, 40.57, 87.17, 82.07, 76.00),
    ("cifar10", "linear", "js"): (89.41, 83.45, 76.21, 52.01, 84.76, 80.63, 75.05),
    ("cifar10", "student", "js"): (89.93, 86.73, 80.70, 51.02, 88.94, 84.99, 77.39),
    ("cifar100", "linear", "ce"): (56.87, 40.38, 22.71, 7.51, 58.11, 50.65, 42.26),
    ("cifar100", "student", "ce"): (65.91, 58.69, 46.02, 26.83, 62.37, 52.47, 41.02),
    ("cifar100", "linear", "gce"): (64.99, 56.88, 45.51, 26.12, 64.24, 57.26, 44.08),
    ("cifar100", "student", "gce"): (66.02, 58.61, 46.15, 26.88, 61.35, 52.41, 41.01),
    ("cifar100", "linear", "sce"): (55.73, 39.30, 21.68, 6.90, 58.03, 49.32, 41.08),
    ("cifar100", "student", "sce"): (63.75, 55.37, 43.37, 24.07, 55.58, 45.54, 37.08),
    ("cifar100", "linear", "apl"): (51.06, 41.13, 28.87, 9.57, 49.20, 43.95, 31.66),
    ("cifar100", "student", "apl"): (63.29, 54.70, 40.52, 22.63, 62.59, 56.90, 44.05),
    ("cifar100", "linear", "jnpl"): (54.90, 37.96, 21.17, 6.92, 58.18, 49.61, 40.00),
    ("cifar100", "student", "jnpl"): (61.44, 52.93, 35.58, 20.20, 54.98, 44.96, 36.40),
    ("cifar100", "linear", "js"): (64.21, 56.24, 43.26, 22.42, 63.02, 53.73, 40.62),
    ("cifar100", "student", "js"): (64.40, 57.45, 40.43, 23.82, 64.48, 57.58, 43.26),
}

# Its Tables 3 and 4, on the data sets' own noise.
_REAL = {
    ("animal10n", "linear", "ce"): 79.4,
    ("animal10n", "student", "ce"): 85.30,
    ("animal10n", "student", "gce"): 85.30,
    ("animal10n", "student", "sce"): 85.66,
    ("webvision", "student", "ce"): 77.68,
    ("webvision", "student", "gce"): 78.72,
    ("webvision", "student", "sce"): 79.04,
}

# The Self-Filtering poster.
_FILTER_NOISES = [(kind, rate) for kind in ("symmetric", "pair", "instance") for rate in (0.2, 0.4)]
_FILTERED = {
    ("sft-cifar10", "linear", "ce"): (92.57, 89.54, 91.53, 89.93, 91.41, 89.97),
    ("sft-cifar100", "linear", "ce"): (71.98, 69.72, 71.23, 69.29, 71.83, 69.91),
}


def published(settings: Settings) -> float | None:
    """The figure for this preset, head, base loss and noise, if there is one."""
    key = (settings.preset, settings.head, settings.base.partition(":")[0])
    kind, rate = noise.parse(settings.noise)
    if not rate:
        return _REAL.get(key)
    figures = dict(zip(_NOISES, _BENCHMARKS.get(key, ()), strict=False))
    figures |= zip(_FILTER_NOISES, _FILTERED.get(key, ()), strict=False)
    return figures.get((kind.partition("-")[0], rate))
