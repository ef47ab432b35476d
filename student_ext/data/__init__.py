"""Data sets in their own layouts, label tables, and seeded label noise."""

from . import noise
from .detect import DATASETS, load, load_samples
from .errors import InputError, UnreadableImage
from .features import column_scale
from .files import check_output, replacing, write_csv
from .formats import read_csv
from .options import COLUMN_OPTIONS, column_options
from .split import Data, Source, Split

__all__ = [
    "COLUMN_OPTIONS",
    "DATASETS",
    "Data",
    "InputError",
    "Source",
    "Split",
    "UnreadableImage",
    "check_output",
    "column_options",
    "column_scale",
    "load",
    "load_samples",
    "noise",
    "read_csv",
    "replacing",
    "write_csv",
]
