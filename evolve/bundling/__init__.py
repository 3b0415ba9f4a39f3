"""Bundles code from several files into one stand-alone file, without running any of it."""

from evolve.bundling.functions import Function
from evolve.bundling.linker import carry, merge

__all__ = ["Function", "carry", "merge"]
