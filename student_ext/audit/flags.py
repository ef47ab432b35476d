"""Which labels to call wrong.

A negative margin is either a wrong label or the model's own mistake, and with weak features the
mistakes can be a tenth of the data. So only the worst margins are flagged, as many as there seem to
be wrong labels. Of the two estimates of that number, each falls short where the other holds.
"""

import numpy as np

_CLEAR = 1 / 3  # of each class
_NARROW = 0.4  # of the median positive margin
_TAIL = 3  # the most losses of right labels for each narrow loss


def flag(margin: np.ndarray, lead: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    count = max(0, _from_clear_samples(margin, lead, predicted), _from_close_calls(margin))
    flagged = np.zeros(len(margin), bool)
    flagged[np.argsort(margin, kind="stable")[:count]] = True
    return flagged & (margin < 0)


def _from_clear_samples(margin: np.ndarray, lead: np.ndarray, predicted: np.ndarray) -> int:
    """The model is rarely mistaken about a class's clearest samples: disagreement there is noise.

    Short in small classes, where a wrong label pulls its own sample out of the clear ones.
    """
    order = np.lexsort((-lead, predicted))
    sizes = np.bincount(predicted)
    place = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    clear = order[place < _CLEAR * np.repeat(sizes, sizes)]
    wrong = int((margin[clear] < 0).sum())
    # The odds rather than the rate, since people err more on unclear samples.
    return round(len(margin) * wrong / max(1, len(clear) - wrong))


def _from_close_calls(margin: np.ndarray) -> int:
    """Right labels lose no more often than they win narrowly, and many such losses are narrow too.

    Any further losses are noise. Short where classes overlap, so that close calls are many.
    """
    wins, losses = margin[margin >= 0], -margin[margin < 0]
    narrow = _NARROW * np.median(wins) if len(wins) else 0
    return len(losses) - min(int((wins < narrow).sum()), _TAIL * int((losses < narrow).sum()))
