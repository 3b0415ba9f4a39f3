"""A campaign in the browser: as one file, or served live."""

from evolve.genealogy.web.report import write_report
from evolve.genealogy.web.server import Dashboard

__all__ = ["Dashboard", "write_report"]
