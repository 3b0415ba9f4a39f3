"""Finds keys in the environment, and keeps them out of everything that is stored or shown."""

import os
import re

from evolve.config import LLMSettings
from evolve.config.addresses import possible_keys
from evolve.core.errors import UsageError

_VARIABLES = {
    "gemini": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),  # in the SDK's order
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
}
_SECRET_NAME = re.compile(r"(API_?KEY|_KEY|_TOKEN|_SECRET|_PASSWORD)$")
_SHORTEST_SECRET = 12  # a shorter one is a placeholder such as "none", which code may well contain
_SHORTEST_SECRET_IN_AN_ERROR = 6
_SECRET_WORD = "(?:key|token|secret|password|auth)"
_AFTER_A_SECRET_NAME = re.compile(
    rf"""(?i)(?:-{_SECRET_WORD}\s|{_SECRET_WORD}[=:]|bearer)\s*["']?([^\s"']+)"""
)
_LOOKS_RANDOM = re.compile(r"[\w-]*(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z\d]{12}[\w-]*")


def default_models() -> dict[str, LLMSettings]:
    """Return the LLMs of a campaign that names none: Gemini, if it has a key or uses Vertex AI."""
    return (
        {"main": LLMSettings(provider="gemini")} if _first_set(_VARIABLES["gemini"]) or _uses_vertex() else {}
    )


def keys_found() -> dict[str, bool]:
    """Return whether each of the providers' usual variables is set."""
    return {name: bool(_first_set((name,))) for names in _VARIABLES.values() for name in names}


def key_variable(name: str, settings: LLMSettings) -> str | None:
    """Return the variable that holds an LLM's key, or None if it may need none."""
    names = (settings.api_key_env,) if settings.api_key_env else _VARIABLES.get(settings.provider, ())
    if found := _first_set(names):
        key = os.environ[found].strip()
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{found} holds characters that no key has")
    elif names and (settings.api_key_env or not _may_need_no_key(settings)):
        raise UsageError(f"llm '{name}' needs a key: set {names[-1]}")
    return found


class Redactor:
    """Blanks keys out of text. Servers echo keys, and coding agents read the environment."""

    def __init__(self, *models: LLMSettings, command: str = "") -> None:
        commands = " ".join([command, *(model.command or "" for model in models)])
        named = {model.api_key_env for model in models}
        secrets = [value for name, value in os.environ.items() if name in named or _SECRET_NAME.search(name)]
        secrets += map(os.path.expandvars, _AFTER_A_SECRET_NAME.findall(commands))
        secrets += _LOOKS_RANDOM.findall(commands)
        addresses = [value for name, value in os.environ.items() if name.endswith("_BASE_URL")]
        addresses += [*(model.base_url or "" for model in models), *re.findall(r"\w+://[^\s\"']+", commands)]
        secrets += [part for address in addresses for part in possible_keys(address)]
        # The longest go first, since one may hold another.
        self._secrets = sorted({secret.strip() for secret in secrets}, key=len, reverse=True)

    def __call__(self, text: str, shortest: int = _SHORTEST_SECRET) -> str:
        for secret in self._secrets:
            if len(secret) >= shortest:
                text = text.replace(secret, "[key]")
        return text

    def line(self, message: object) -> str:
        """Return an error as one short line."""
        return " ".join(self(str(message), _SHORTEST_SECRET_IN_AN_ERROR).split())[:300]


def _may_need_no_key(settings: LLMSettings) -> bool:
    if settings.provider == "gemini":
        return _uses_vertex()
    return bool(settings.base_url or os.environ.get(f"{settings.provider.upper()}_BASE_URL"))


def _first_set(names: tuple[str, ...]) -> str | None:
    return next((name for name in names if os.environ.get(name, "").strip()), None)


def _uses_vertex() -> bool:
    older = os.environ.get("GOOGLE_GENAI_USE_VERTEXAI", "")
    return os.environ.get("GOOGLE_GENAI_USE_ENTERPRISE", older).lower() in ("1", "true")
