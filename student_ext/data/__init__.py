"""Data sets in their own layouts, label tables, and seeded label noise."""

from . import noise
from .detect import DATASETS, load
from .errors import InputError, UnreadableImage
from .features import column_scale
from .files import check_output, replacing, write_csv
from .folders import find_images
from .options import COLUMN_OPTIONS, column_options
from .split import Data, Split
from .tables import read_csv

__all__ = [
    "COLUMN_OPTIONS",
    "DATASETS",
    "Data",
    "InputError",
    "Split",
    "UnreadableImage",
    "check_output",
    "column_options",
    "column_scale",
    "find_images",
    "load",
    "noise",
    "read_csv",
    "replacing",
    "write_csv",
]
