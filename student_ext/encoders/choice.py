"""Which encoder a data set gets."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import numpy as np

from student_ext.data import InputError, Split, UnreadableImage

from .pictures import IMAGE_ENCODER, ImageEncoder
from .texts import ENGLISH_ENCODER, MULTILINGUAL_ENCODER, TextEncoder

Encoder = ImageEncoder | TextEncoder

_PICTURES, _TEXTS, _CHARACTERS = 32, 2000, 1000  # how many are looked at
_CLEAR_LEAD = 10  # in log-likelihood; by less, another language often wins on a short English text
_MOST_FOREIGN = 0.01  # of the texts


def default_encoder(split: Split) -> str:
    """Name the default encoder. The English one is better in English, and reads nothing else."""
    if split.texts is None:
        return IMAGE_ENCODER
    return ENGLISH_ENCODER if _is_english(split.texts) else MULTILINGUAL_ENCODER


def encoder_for(split: Split, name: str | None = None, size: int | None = None) -> Encoder:
    """Load the encoder `name`, or the default one, for this split's pictures or texts."""
    if split.texts is not None:
        if size is not None:
            raise InputError("texts have no image size")
        return TextEncoder(name or default_encoder(split))
    if not split.has_images:
        raise InputError("these samples are feature vectors already, and need no encoder")
    return ImageEncoder(name or default_encoder(split), size, _typical_side(split))


def load_encoder(folder: str | Path) -> Encoder:
    """Open what an encoder's `save` wrote. This needs no network."""
    if not Path(folder).is_dir():
        raise FileNotFoundError(f"the encoder's folder {folder} does not exist")
    is_text = Path(folder, "modules.json").exists()
    return TextEncoder.stored(folder) if is_text else ImageEncoder(str(folder))


def _is_english(texts: np.ndarray) -> bool:
    from py3langid import rank

    rows = np.random.default_rng(0).choice(len(texts), min(len(texts), _TEXTS), replace=False)
    scores = (dict(rank(texts[row][:_CHARACTERS].lower())) for row in rows)
    foreign = sum(max(score.values()) - score["en"] > _CLEAR_LEAD for score in scores)
    return foreign <= _MOST_FOREIGN * len(rows)


def _typical_side(split: Split) -> float:
    sides: list[float] = []
    for row in np.unique(np.linspace(0, len(split) - 1, _PICTURES, dtype=int)).tolist():
        with suppress(UnreadableImage):
            sides.append(min(split.image(row).size))
    return float(np.median(sides or [np.inf]))
