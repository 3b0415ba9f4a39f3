"""Language models behind one small interface, with retries and prices."""

from evolve.llm.client import LLMClient
from evolve.llm.keys import Redactor, default_models, keys_found
from evolve.llm.provider import Completion, RequestLost, RequestRefused, Unavailable

__all__ = [
    "Completion",
    "LLMClient",
    "Redactor",
    "RequestLost",
    "RequestRefused",
    "Unavailable",
    "default_models",
    "keys_found",
]
