"""Finds where a model's time goes, and writes the costliest parts as problems."""

from evolve.models.extraction.extract import extract
from evolve.models.extraction.profile import profile

__all__ = ["extract", "profile"]
