"""Shows a campaign in the browser, as one HTML file or from a live server."""

from evolve.genealogy.web.report import write_report
from evolve.genealogy.web.server import Dashboard

__all__ = ["Dashboard", "write_report"]
