"""Which labels to call wrong.

The model disputes a label whose margin is negative. That is a wrong label or the model's own
mistake, and with weak features the mistakes can be a tenth of the data. They fall on unclear
samples, and go both ways between classes. The disputes that break this pattern tell how many
labels are wrong: those on clear samples show careless labels, and those that run one way show a
labeller's bias. That many of the worst disputes are flagged.
"""

import numpy as np

from .model_faults import CHANCE, overreach, places

_CLEAR = 1 / 3, 0.7  # the least and the most of a class that counts as clear
_NARROW = 0.6  # of the median lead
_UNEVEN = 1.3  # the most that a model's own mistakes favour one direction, apart from chance
_HIDDEN = 4  # biased labels for each dispute beyond that; the model learns the others
_FEW = 10  # disputes, which say little about a direction


def flag(
    margin: np.ndarray, lead: np.ndarray, given: np.ndarray, predicted: np.ndarray
) -> np.ndarray:
    """Return which labels look wrong. `predicted` differs from `given` where `margin` < 0."""
    excused = overreach(lead, given, predicted)
    lead, predicted = np.where(excused, 0, lead), np.where(excused, given, predicted)
    disputed = np.flatnonzero(predicted != given)
    source, target = predicted[disputed], given[disputed]
    sizes = np.bincount(predicted, minlength=given.max(initial=0) + 1)
    gained, lost = (np.bincount(side, minlength=len(sizes)) for side in (target, source))
    careless = _careless(lead, given, predicted)
    # Careless labels, too, make a small class gain more than it loses, and that is no bias.
    scaled = np.bincount(source, np.maximum(1, sizes[target] / sizes[source]), len(sizes))
    expected = _UNEVEN * np.maximum(scaled, careless / len(sizes))
    one_way = gained - expected - CHANCE * np.sqrt(_UNEVEN * (gained + lost))
    count = careless + _HIDDEN * float(one_way.clip(0).sum())

    # Of two equal disputes, the likelier fault is the one that runs the way that most others do.
    overuse = (gained + _FEW) / (lost + _FEW)
    depth = margin[disputed] * np.sqrt(overuse[target] / overuse[source])
    flagged = np.zeros(len(margin), bool)
    flagged[disputed[np.argsort(depth, kind="stable")[: round(count)]]] = True
    return flagged


def _careless(lead: np.ndarray, given: np.ndarray, predicted: np.ndarray) -> float:
    """Estimate the careless labels from the disputes on each class's clearer samples.

    Among few classes, more samples are clear. In a small class more must count, since a wrong label
    pulls its own sample out of the clear ones.
    """
    sizes = np.bincount(predicted)
    share = max(_CLEAR[0], (np.count_nonzero(sizes) or 1) ** -0.4)
    taken = np.minimum(share * sizes + 2 * sizes**0.5, _CLEAR[1] * sizes)
    clear = places(predicted, -lead) <= np.ceil(taken)[predicted]
    wrong = int((clear & (predicted != given)).sum())
    # The odds rather than the rate, since people err more on unclear samples.
    count = len(given) * wrong / max(1, int(clear.sum()) - wrong)
    # Classes may lie so far apart that all is clear. Mistakes are no commoner than narrow wins.
    wins = lead[predicted == given]
    barely = (wins < _NARROW * np.median(wins)).sum() if len(wins) else 0
    return max(count, len(given) - len(wins) - int(barely))
