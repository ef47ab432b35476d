"""Feature columns, put on one scale."""

import numpy as np

from .errors import InputError

_PROBE = 8192  # rows that fix the centre and the spread
_JUDGES = 2048  # rows that choose among the scales
_NEIGHBOURS = 10
_CLEAR_GAIN = 1.05
_LARGE = 3  # times the usual column's spread
_ABSURD = 100  # times as far out as the rest of its column


def column_scale(
    x: np.ndarray, labels: np.ndarray, source: object = "features", rows: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The centre [D] and scale [D] that give `(x - centre) / scale` entries of about unit size.

    One scale for all columns keeps an embedding's geometry. Columns get their own only if that
    clearly brings samples nearer to others of their label, as it does when units differ.
    `rows` are the samples' places in `source`, by which an error names a cell.
    """
    probe = x[np.sort(np.random.default_rng(0).permutation(len(x))[:_PROBE])].astype(float)
    low, high = x.min(0).astype(float), x.max(0).astype(float)
    if (low == high).all():
        raise InputError(f"{source}: every row is the same, so nothing tells the classes apart")
    unit = np.maximum(-low, high).max()  # squares of the raw values could overflow
    probe /= unit
    centre, spread = probe.mean(0), probe.std(0) * (low < high)
    distance = np.ma.masked_equal(np.abs(probe - np.median(probe, 0)), 0)
    common = np.ma.median(distance, 0).filled(np.inf) * unit
    # Probabilities leap from nearly 0 to 1 by right.
    for column in np.flatnonzero((high - low > _ABSURD * common) & (high - low > 1)):
        _refuse_absurd(x[:, column].astype(float), f"{source}, column {column}", rows)

    usual = np.median(spread[spread > 0]) if spread.any() else 1.0
    scales = [
        np.full_like(spread, usual),
        np.where(spread > _LARGE * usual, spread, usual),
        np.where(spread > 0, spread, usual),
    ]
    judges = _judges(labels)
    judged = x[judges].astype(float) / unit - centre
    agreement = np.array([_agreement(judged / scale, labels[judges]) for scale in scales])
    if spread.max() > _ABSURD * usual:  # no embedding is like that, whatever a few labels say
        agreement[0] = -1
    if np.mean(spread > _LARGE * usual) > 0.1:  # nor one with a few columns added
        agreement[1] = -1
    scale = scales[np.argmax(agreement * _CLEAR_GAIN >= agreement.max())]
    return centre * unit, scale * unit * (np.mean((spread / scale) ** 2) ** 0.5 or 1)


def _refuse_absurd(values: np.ndarray, where: str, rows: np.ndarray | None) -> None:
    """Stop at a few cells far beyond a gap, as 999999 for "unknown" is. A long tail has no gap."""
    distance = np.abs(values - np.median(values))
    ranked = np.sort(distance[distance > 0])
    rest = max(len(ranked) - 1 - len(values) // 20, min(20, len(values) // 2), 1)
    if len(gaps := np.flatnonzero(ranked[rest:] / _ABSURD > ranked[rest - 1 : -1])):
        row = np.argmax(distance >= ranked[rest + gaps[0]])
        place = row if rows is None else rows[row]
        raise InputError(
            f"{where}, row {place} (both from 0): {values[row]:g} is over {_ABSURD} times as far"
            " out as the rest of its column; correct it, or put the column's median in its place"
        )


def _judges(labels: np.ndarray) -> np.ndarray:
    """Labelled rows, from few enough classes that each has others of its class among them."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(labels >= 0))
    group = rng.permutation(labels.max() + 1)[labels[rows]] // (_JUDGES // _NEIGHBOURS)
    return np.sort(rows[np.argsort(group, kind="stable")[:_JUDGES]])


def _agreement(x: np.ndarray, labels: np.ndarray) -> float:
    """The share of a sample's nearest neighbours that have its label."""
    distance = (x * x).sum(1) - 2 * x @ x.T
    np.fill_diagonal(distance, np.inf)
    count = min(_NEIGHBOURS, len(x) // 8 + 1)
    nearest = np.argpartition(distance, count - 1)[:, :count]
    return float(np.mean(labels[nearest] == labels[:, None]))
