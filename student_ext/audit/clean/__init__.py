"""`clean` matches tables of verdicts to the samples, and filters a copy of the data by them."""

from .matching import Matcher
from .policy import Policy
from .run import Cleaning
from .verdicts import Verdicts

__all__ = ["Cleaning", "Matcher", "Policy", "Verdicts"]
