"""Data sets in their own layouts, label tables, and seeded label noise."""

from . import noise
from .detect import DATASETS, load
from .folders import find_images
from .split import Data, Split, UnreadableImage

__all__ = [
    "DATASETS",
    "Data",
    "Split",
    "UnreadableImage",
    "find_images",
    "load",
    "noise",
]
