"""Labels are reviewed on a page that is one HTML file, with nothing to fetch."""

from .previews import Previews
from .report import write_report

__all__ = ["Previews", "write_report"]
