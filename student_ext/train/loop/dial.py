"""The tempered form's robustness, which a run sets from how well it fits its labels.

Robustness mutes the samples on which the model and the label disagree. While the model underfits,
most of those are right labels that it has yet to learn, and muting them slows it down. Once it
fits as many labels as are right, what is left to learn is wrong.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from student_ext.loss.tempered import order, ramp
from student_ext.train.inputs import holdout
from student_ext.train.settings import Settings

from .temperature import confidence, fit_through_noise, right_share, temperature_for
from .verdicts import Verdicts

_FEWEST, _MOST, _SHARE = 200, 2000, 0.1  # how many samples stay unseen, and their share
# A model that guesses its way through the hard samples fits about half of the right labels.
_UNDERFIT, _FIT = 0.5, 0.85
_STEADY = 0.15  # a change of robustness that hardly moves the logits' scale
_STORED = ("robustness", "right_share", "confidence")


def highest(classes: int, most_common: float) -> float:
    """The robustness q for a model that fits: 0.9 up to 10 classes, and 0.5 from 63 to 8,000.

    A label that the model is sure of weighs K^q times as much as one at chance, so few classes need
    a higher q to mute wrong labels as well. A high q also weighs all classes alike, which costs
    accuracy where one class has most samples. So q fades as the share `most_common` passes a half.
    """
    even = max(min(0.5, 3.05 / order(classes)), 0.9 / max(1, math.log10(classes)))
    return float(np.interp(most_common, (0.5, 1), (even, 0)))


def softness(classes: int) -> float:
    """For a frozen encoder and few samples: 1 up to 10 classes, and 0 from 20.

    A sharp loss places the boundaries by the few samples next to them, whose labels are the least
    sure. Under a soft one all of a class's samples pull, but many classes cannot be told apart.
    """
    return ramp(classes, zero_at=20, one_at=10)


class Dial:
    """Holds the robustness of the next epoch. None leaves it to the head.

    The share of right labels is estimated on `unseen` rows, in the first half of the run. They are
    the held-out rows, or else training rows that wait for the second half.
    """

    def __init__(
        self, settings: Settings, labels: np.ndarray, classes: int, held: np.ndarray
    ) -> None:
        self.robustness: float | None = settings.robustness
        self.softness, self.right_share = 0.0, 1.0
        self.confidence = 1.0  # on trained rows, at the temperature that last suited unseen ones
        self.classes, self.epochs = classes, settings.epochs
        # What always answering the most common label would score.
        self.chance = int(np.bincount(labels).max()) / (len(labels) + 1)
        self.highest = highest(classes, self.chance)
        self.unseen = np.zeros(0, int)
        if not settings.tempered or settings.robustness is not None:
            return
        if _SHARE * len(labels) < _FEWEST:  # any network learns so few samples by heart
            self.softness = softness(classes) if settings.frozen else 0.0
            self.robustness = self.highest * (1 - self.softness / 3)
        elif settings.epochs > 1:
            if held.sum() < _FEWEST:
                share = min(_SHARE, _MOST / len(labels))
                held = next(holdout.folds(labels, share, settings.seed), held)
            self.unseen = np.random.default_rng(0).permutation(np.flatnonzero(held))[:_MOST]

    def withheld(self, epoch: int) -> np.ndarray:
        """The rows that this epoch, counted from 1, must not train on."""
        return self.unseen if epoch <= self.epochs / 2 else self.unseen[:0]

    def is_due(self, epoch: int) -> bool:
        """Whether to turn it after this epoch: the first eight, ever fewer others, and the last."""
        interval = 2 ** max(0, epoch.bit_length() - 3)
        return len(self.unseen) > 0 and (epoch % interval == 0 or epoch == self.epochs)

    def turn(self, trained: Verdicts, unseen: Verdicts | None, past: list[float]) -> float | None:
        """Set the robustness from verdicts against the given labels, and return a temperature.

        `past` has the robustness of each epoch so far. None keeps the head's temperature. All ranks
        have the same verdicts, and so agree.
        """
        if unseen is not None:
            self.right_share = right_share(unseen, self.chance, errors=2)
            fitted = fit_through_noise(unseen, self.classes)
            self.confidence = float(confidence(trained.best, self.classes, fitted).mean())
        fit = (trained.right.mean() - self.chance) / (self.right_share - self.chance)
        self.robustness = float(np.interp(fit, (_UNDERFIT, _FIT), (0, self.highest)))
        # Under the last fit on unseen rows, the confidence grows with the accuracy. It holds unless
        # the robustness has moved since the epoch before it: the logits' scale follows with a lag.
        if unseen is None and np.ptp(past[max(0, self.epochs // 2 - 2) :]) <= _STEADY:
            return None
        return temperature_for(self.confidence, trained, self.classes)

    def state_dict(self) -> dict[str, Any]:
        numbers = {name: getattr(self, name) for name in _STORED}
        return numbers | {"unseen": torch.from_numpy(self.unseen)}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is None:  # a run that began before format 3 keeps the head's default
            self.robustness, self.unseen = None, self.unseen[:0]
            return
        for name in _STORED:
            setattr(self, name, state[name])
        self.unseen = state["unseen"].numpy()
