"""The page on which labels are reviewed. It is one HTML file, with nothing to fetch."""

from .previews import Previews
from .report import write_report

__all__ = ["Previews", "write_report"]
