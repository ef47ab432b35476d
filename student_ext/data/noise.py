"""Seeded label noise. Each label is drawn once, from the original label."""

from dataclasses import replace

import numpy as np

from .errors import InputError, UnreadableImage
from .split import Data, Split

# CIFAR-100's 20 superclasses, each as the ids of its five classes.
CIFAR100_SUPERCLASSES = (
    (4, 30, 55, 72, 95),  # aquatic mammals
    (1, 32, 67, 73, 91),  # fish
    (54, 62, 70, 82, 92),  # flowers
    (9, 10, 16, 28, 61),  # food containers
    (0, 51, 53, 57, 83),  # fruit and vegetables
    (22, 39, 40, 86, 87),  # household electrical devices
    (5, 20, 25, 84, 94),  # household furniture
    (6, 7, 14, 18, 24),  # insects
    (3, 42, 43, 88, 97),  # large carnivores
    (12, 17, 37, 68, 76),  # large man-made outdoor things
    (23, 33, 49, 60, 71),  # large natural outdoor scenes
    (15, 19, 21, 31, 38),  # large omnivores and herbivores
    (34, 63, 64, 66, 75),  # medium-sized mammals
    (26, 45, 77, 79, 99),  # non-insect invertebrates
    (2, 11, 35, 46, 98),  # people
    (27, 29, 44, 78, 93),  # reptiles
    (36, 50, 65, 74, 80),  # small mammals
    (47, 52, 56, 59, 96),  # trees
    (8, 13, 48, 58, 90),  # vehicles 1
    (41, 69, 81, 85, 89),  # vehicles 2
)

# Data set -> (its number of classes, {class: the class that it is mistaken for}).
ASYMMETRIC = {
    "mnist": (10, {2: 7, 3: 8, 5: 6, 6: 5, 7: 1}),
    # truck -> automobile, bird -> airplane, deer -> horse, cat <-> dog
    "cifar10": (10, {9: 1, 2: 0, 4: 7, 3: 5, 5: 3}),
    "cifar100": (
        100,
        {g[i]: g[(i + 1) % 5] for g in CIFAR100_SUPERCLASSES for i in range(5)},
    ),
}

KINDS = (
    "symmetric",
    "pair",
    "instance",
    "asymmetric",
    *(f"asymmetric-{m}" for m in ASYMMETRIC),
)

_RATE_SPREAD = 0.1  # of the per-sample flip rates in Xia et al. 2020
_THUMBNAIL = (32, 32)  # what stands for an image file in instance-dependent noise


def parse(spec: str) -> tuple[str, float]:
    """The kind and the rate of a spec such as "symmetric:0.6"; "none" has rate 0."""
    if spec == "none":
        return "symmetric", 0.0
    kind, _, text = spec.partition(":")
    if kind not in KINDS:
        raise InputError(f"noise {spec!r}: expected KIND:RATE, with KIND one of {', '.join(KINDS)}")
    try:
        rate = float(text)
    except ValueError:
        rate = np.nan
    if not 0 <= rate <= 1:
        raise InputError(f"noise {spec!r}: the rate must be from 0 to 1, as in {kind}:0.4")
    return kind, rate


def apply(spec: str | None, data: Data, seed: int) -> Data:
    """`data` with noisy training labels, and with the true ones in `clean_labels`."""
    if spec is None or spec == "none":
        return data
    kind, rate = parse(spec)
    train, count = data.train, len(data.classes)
    labels = train.labels
    rng = np.random.default_rng(seed)
    flip = rng.random(len(labels)) < (
        _flip_rates(rate, len(labels), rng) if kind == "instance" else rate
    )
    if kind == "symmetric":
        wrong = (labels + rng.integers(1, count, len(labels))) % count
    elif kind == "pair":
        wrong = (labels + 1) % count
    elif kind == "instance":
        wrong = _instance_labels(train, flip, count, rng)
    else:
        wrong = _asymmetric_map(kind.partition("-")[2] or data.kind, count)[labels]
    clean = labels if train.clean_labels is None else train.clean_labels
    return replace(
        data,
        train=replace(train, labels=np.where(flip, wrong, labels), clean_labels=clean),
    )


def _asymmetric_map(name: str, count: int) -> np.ndarray:
    if name not in ASYMMETRIC:
        named = ", ".join(f"asymmetric-{known}:RATE" for known in ASYMMETRIC)
        raise InputError(f"{name} data has no asymmetric noise map: use {named} or pair:RATE")
    expected, moves = ASYMMETRIC[name]
    if count != expected:
        raise InputError(f"the {name} noise map needs {expected} classes, but the data has {count}")
    return np.array([moves.get(label, label) for label in range(count)])


def _flip_rates(rate: float, size: int, rng: np.random.Generator) -> np.ndarray:
    """Draws from a normal around `rate`, truncated to [0, 1]. Rate 0 means no noise."""
    rates = np.full(size, -1.0 if rate else 0.0)
    while (outside := (rates < 0) | (rates > 1)).any():
        rates[outside] = rng.normal(rate, _RATE_SPREAD, outside.sum())
    return rates


def _instance_labels(
    split: Split, flip: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """For each flipped sample, a draw from softmax(x W_y) over the other classes."""
    if split.texts is not None:
        raise InputError("instance noise needs pictures or vectors, not texts: use another kind")
    wrong = split.labels.copy()
    for label in np.unique(split.labels[flip]):
        rows = np.flatnonzero(flip & (split.labels == label))
        x = np.stack([_vector(split, row) for row in rows.tolist()])  # [n, F]
        if len(x) < x.shape[1]:
            # With x' = Q R, x W = R' (Q' W), and Q' W is standard normal too: n draws a class
            # instead of F, which matters with thousands of classes.
            x = np.transpose(np.linalg.qr(x.T, mode="r"))
        scores = x @ rng.standard_normal((x.shape[1], count))
        scores[:, label] = -np.inf
        wrong[rows] = (scores + rng.gumbel(size=scores.shape)).argmax(1)
    return wrong


def _vector(split: Split, row: int) -> np.ndarray:
    if split.array is not None:
        return split.array[row].ravel() / (255.0 if split.has_images else 1.0)
    try:
        return np.asarray(split.image(row).resize(_THUMBNAIL)).ravel() / 255.0
    except UnreadableImage:
        return np.zeros(_THUMBNAIL[0] * _THUMBNAIL[1] * 3)
