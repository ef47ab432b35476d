"""Data sets in their own layouts, label tables, and seeded label noise."""

from . import noise
from .detect import load
from .split import Data, Split, UnreadableImage

__all__ = ["Data", "Split", "UnreadableImage", "load", "noise"]
