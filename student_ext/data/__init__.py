"""Data sets in their own layouts, label tables, and seeded label noise."""

from . import noise
from .detect import DATASETS, load
from .folders import find_images
from .readable import drop_unreadable
from .split import Data, Split, UnreadableImage

__all__ = [
    "DATASETS",
    "Data",
    "Split",
    "UnreadableImage",
    "drop_unreadable",
    "find_images",
    "load",
    "noise",
]
