"""Language models behind one small interface, with retries and prices."""

from evolve.llm.model import Model, default_models, keys_found
from evolve.llm.provider import Completion, Unavailable

__all__ = ["Completion", "Model", "Unavailable", "default_models", "keys_found"]
