"""Which pictures are duplicates, judged on all of their pixels.

A copy may be scaled, compressed, a little brighter or darker, and have its margins trimmed. Once
the two are aligned, no spot may differ, so one word or one scratch makes another picture.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from PIL.Image import Image
from PIL.ImageFilter import GaussianBlur
from scipy.optimize import least_squares

from student_ext.progress import counted

from ..identity import content
from .vectors import Vectors

_REACH = 3  # times that of vectors, since the pixels have the last word
_THUMBNAIL_LEVELS = 2  # by which the thumbnails of a scaled or compressed copy differ, on average

_SMALLEST, _LARGEST = 48, 1280  # pixels on the longer side, at which pictures are compared
_BLUR, _BLURRED_SIDE = 1.5, 100  # pixels; the blur shrinks with a picture below that side
_MOST_GAIN = 1.25
_MOST_OFFSET = 0.5  # standard deviations of the picture
_ROUNDING = 4  # levels of 255
_MOST_ERROR = 0.15  # of a picture's range
_MOST_PEAK = 25  # times the usual error at an edge
_LEAST_CORRELATION = 0.5

_SIDES = (16, 64, 256)  # at which pictures are aligned, from coarse to fine
_STEP = 0.05  # pixels
_MOST_TRIMMED = 0.15  # of the width or the height, on each side
_MOST_MISFIT = 0.3  # the standard deviation of the errors, over that of the picture

Size = tuple[int, int]


class Pictures(Vectors):
    def candidates(self) -> np.ndarray:
        """Add the neighbours with equal thumbnails, as scaling can move an embedding far."""
        own, train = self.own.thumbnails, self.train.thumbnails
        assert own is not None and train is not None
        distances, others = self.neighbours
        levels = [np.abs(own - train[column].astype(np.int16)).mean(1) for column in others.T]
        alike = np.stack(levels, 1) <= _THUMBNAIL_LEVELS
        return self.neighbours.pairs(alike | (distances <= _REACH * self.reach))

    def counted(self, pairs: np.ndarray) -> Iterator[list[int]]:
        for n in counted(range(len(pairs)), "Comparing") if len(pairs) else ():
            yield pairs[n].tolist()

    def same(self, row: int, other: int) -> bool:
        own, train = self.own.samples, self.train.samples
        if content(own, row) == content(train, other):
            return True
        return same_picture(own.image(row), train.image(other))


def same_picture(a: Image, b: Image) -> bool:
    """Say whether one picture shows nothing but the other, or a large part of the other."""
    small, large = sorted((max(a.size), max(b.size)))
    if small < min(_SMALLEST, large / 2):  # so few pixels would fit many pictures
        return False
    a, b = a.convert("RGB"), b.convert("RGB")
    for picture in (a, b):  # copies by now
        picture.thumbnail((_LARGEST, _LARGEST))
    return _agree(a, b, np.zeros(4)) or any(
        (margins := _trimmed(whole, part)) is not None and _agree(whole, part, margins)
        for whole, part in ((a, b), (b, a))
    )


def _agree(whole: Image, part: Image, margins: np.ndarray) -> bool:
    size = min(whole.width, part.width), min(whole.height, part.height)
    blur = GaussianBlur(_BLUR * min(1, max(size) / _BLURRED_SIDE))
    views = _inside(whole, margins, size), part.resize(size)
    a, b = (np.asarray(view.filter(blur), np.float32) for view in views)
    errors = np.abs(_errors(a, b))
    if errors.max() > _MOST_ERROR * np.ptp(b):
        return False
    # The blur hides fine textures, which must be alike too.
    fine_a, fine_b = np.asarray(views[0]) - a, np.asarray(views[1]) - b
    if np.mean(fine_a * fine_b) < _LEAST_CORRELATION * fine_a.std() * fine_b.std() - 1:
        return False
    # Compression leaves errors at every edge, whereas other content stands out in one spot.
    at_edges = errors[np.abs(fine_b) >= np.abs(fine_b).mean()]
    return bool(errors.max() <= max(_MOST_PEAK * np.median(at_edges), _ROUNDING))


def _errors(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the differences that a small change of brightness and contrast leaves."""
    contrast = b.std()
    gain = np.clip((contrast + 1) / (a.std() + 1), 1 / _MOST_GAIN, _MOST_GAIN)
    offset = np.clip(b.mean() - gain * a.mean(), -_MOST_OFFSET * contrast, _MOST_OFFSET * contrast)
    return b - gain * a - offset


def _inside(picture: Image, margins: np.ndarray, size: Size) -> Image:
    """Return what lies within the left, top, right and bottom `margins`, which are shares."""
    left, top, right, bottom = margins * np.tile(picture.size, 2)
    return picture.resize(size, box=(left, top, picture.width - right, picture.height - bottom))


def _trimmed(whole: Image, part: Image) -> np.ndarray | None:
    """Find the margins that were cut from `whole` to give `part`. Return None if none were."""

    # The unknowns are 1 + margins, as the solver's steps are in proportion to them.
    def errors(unknowns: np.ndarray, source: Image, target: Image) -> np.ndarray:
        view = _inside(source, unknowns - 1, target.size)
        return _errors(np.asarray(view), np.asarray(target)).ravel()

    unknowns = np.full(4, 1.02)
    for side in _SIDES:
        source, target = _grey(whole, 2 * side), _grey(part, side)
        fit = least_squares(
            errors,
            unknowns,
            bounds=(1, 1 + _MOST_TRIMMED),
            method="dogbox",
            xtol=_STEP / side / 5,
            diff_step=_STEP / side,
            max_nfev=8,
            args=(source, target),
        )
        unknowns = fit.x
        untrimmed = (unknowns.max() - 1) * side < _STEP
        if untrimmed or fit.fun.std() > _MOST_MISFIT * np.asarray(target).std():
            return None
    return unknowns - 1


def _grey(picture: Image, side: int) -> Image:
    return picture.convert("F").resize((min(picture.width, side), min(picture.height, side)))
