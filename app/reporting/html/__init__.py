"""The HTML report: `data` says what it shows, and `viewer/` draws that, here or on any page."""

from .data import about, report_data, report_of
from .page import asset, document, report_html

__all__ = ["about", "asset", "document", "report_data", "report_html", "report_of"]
