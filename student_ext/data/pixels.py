"""Pixels of any depth and range, as 8 bits."""

import numpy as np

_STRAY = 0.001  # the share of pixels at either end that has no say in the range
_NO_DATA = -999  # maps mark their gaps with one value below this
_LEAST_USED = 0.25  # of a usual range; a picture that uses less is stretched


def black_and_white(pixels: np.ndarray, whites: tuple[int, ...]) -> tuple[float, float]:
    """The first range from 0 to one of `whites` that suits the pixels, or else their own."""
    some = pixels.ravel()[:: pixels.size // 1_000_003 | 1].astype(float)
    least, most = float(pixels.min()), float(pixels.max())
    if least <= _NO_DATA and (some > least).any():
        some = some[some > least]
    stray = min(int(np.ceil(len(some) * _STRAY)), (len(some) - 1) // 2)
    low, high = np.partition(some, [stray, -1 - stray])[[stray, -1 - stray]].tolist()
    if low == high:
        low, high = least, most
    white = next((white for white in whites if low >= 0 and high <= white), 0)
    lossless = low == high or (white == 255 and (some == some.round()).all())
    if white and (lossless or high - low >= _LEAST_USED * white):
        return 0, white
    return (least, most) if high - low >= _LEAST_USED * (most - least) else (low, high)


def to_bytes(pixels: np.ndarray, black: float, white: float) -> np.ndarray:
    shifted = pixels.astype(np.float32).clip(black, white) - black
    return (shifted * (255 / ((white - black) or 1))).round().clip(0, 255).astype(np.uint8)
