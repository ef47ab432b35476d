"""Which labels to call wrong.

A negative margin is either a wrong label or the model's own mistake, and with weak features the
mistakes can be a tenth of the data. So only the worst margins are flagged, as many as there seem to
be wrong labels. Of the three estimates of that number, each falls short where another holds.
"""

import numpy as np

# Chosen together, by leaving out one data set at a time: see docs/audit.md.
_CLEAR = 0.4, 0.7  # of a class, the least and the most
_NARROW = 0.6  # of the median positive margin
_WIDE = 1.5  # likewise
_TAIL = 3  # the most losses of right labels for each narrow loss
_UNEVEN = 1.5  # the most that a model's own mistakes favour one direction, chance apart
_HIDDEN = 10  # wrong labels for each dispute beyond that


def flag(
    margin: np.ndarray, lead: np.ndarray, given: np.ndarray, predicted: np.ndarray
) -> np.ndarray:
    wins = margin[margin >= 0]
    usual = np.median(wins) if len(wins) else 0
    learnable = margin > -_WIDE * usual  # a label that loses by more does not follow the features
    count = max(
        _from_clear_samples(margin, lead, predicted),
        _from_close_calls(margin, _NARROW * usual),
        _from_bias(given[learnable], predicted[learnable]),
    )
    flagged = np.zeros(len(margin), bool)
    flagged[np.argsort(margin, kind="stable")[: round(count)]] = True
    return flagged & (margin < 0)


def _from_clear_samples(margin: np.ndarray, lead: np.ndarray, predicted: np.ndarray) -> float:
    """The model is seldom mistaken about a class's clearer samples: disputes there are noise.

    Among few classes, more samples are clear. In a small class more must count, since a wrong label
    pulls its own sample out of the clear ones.
    """
    order = np.lexsort((-lead, predicted))
    sizes = np.bincount(predicted)
    place = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    share = max(_CLEAR[0], np.count_nonzero(sizes) ** -0.4)
    taken = np.minimum(share * sizes + 2 * sizes**0.5, _CLEAR[1] * sizes)
    clear = order[place < np.repeat(taken, sizes)]
    wrong = int((margin[clear] < 0).sum())
    # The odds rather than the rate, since people err more on unclear samples.
    return len(margin) * wrong / max(1, len(clear) - wrong)


def _from_close_calls(margin: np.ndarray, narrow: float) -> float:
    """Right labels lose no more often than they win narrowly, and many such losses are narrow too.

    Any further losses are noise. Short where classes overlap, so that close calls are many.
    """
    wins, losses = margin[margin >= 0], -margin[margin < 0]
    return len(losses) - min(int((wins < narrow).sum()), _TAIL * int((losses < narrow).sum()))


def _from_bias(given: np.ndarray, predicted: np.ndarray) -> float:
    """A model's mistakes between two classes go both ways, and a labeller's bias goes one way.

    Such labels follow the features, so the model learns most of them, and disputes only the rest.
    """
    sizes = np.bincount(predicted, minlength=given.max(initial=0) + 1)
    pairs, disputes = np.unique(
        (predicted * len(sizes) + given)[predicted != given], return_counts=True
    )
    source, target = np.divmod(pairs, len(sizes))
    reverse = target * len(sizes) + source
    place = np.searchsorted(pairs, reverse).clip(max=len(pairs) - 1)
    back = np.where(pairs[place] == reverse, disputes[place], 0)
    # Careless labels, too, flow mostly from a large class to a small one.
    even = back * np.maximum(1, sizes[source] / sizes[target].clip(1))
    chance = 2 * np.sqrt(_UNEVEN * (disputes + back))  # two standard deviations
    return _HIDDEN * float((disputes - _UNEVEN * even - chance).clip(0).sum())
