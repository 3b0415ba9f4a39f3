"""Makes one stand-alone file of code that lies in several. Nothing that it reads is run."""

from evolve.bundling.functions import Function
from evolve.bundling.linker import carry, merge

__all__ = ["Function", "carry", "merge"]
