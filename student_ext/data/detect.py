from __future__ import annotations

from pathlib import Path

from .npz import load_npz
from .split import Data


def load(source: str | Path) -> Data:
    return load_npz(Path(source))
