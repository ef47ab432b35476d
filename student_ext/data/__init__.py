"""Data sets in their own layouts, label tables, and seeded label noise."""

from . import noise
from .delimited import read_csv
from .detect import DATASETS, load
from .errors import InputError, UnreadableImage
from .features import column_scale
from .files import check_output, replacing, write_csv
from .folders import find_images
from .options import COLUMN_OPTIONS, column_options
from .samples import load_samples
from .split import Data, Split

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
    "load_samples",
    "noise",
    "read_csv",
    "replacing",
    "write_csv",
]
