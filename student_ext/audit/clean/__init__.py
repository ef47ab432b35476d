"""The `clean` command: tables of verdicts, matched to the samples, filter a copy of the data."""

from .matching import Matcher
from .policy import Policy
from .run import Cleaning
from .verdicts import Verdicts

__all__ = ["Cleaning", "Matcher", "Policy", "Verdicts"]
