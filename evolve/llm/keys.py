"""Finds keys in the environment, and keeps them out of everything that is stored or shown."""

import os
import re

from evolve.config import LLMSettings
from evolve.errors import UsageError

_VARIABLES = {
    "gemini": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),  # in the SDK's order
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
}
_SECRET_NAME = re.compile(r"(API_?KEY|_KEY|_TOKEN|_SECRET|_PASSWORD)$")
_SHORTEST_SECRET = 12  # a shorter one is a placeholder such as "none", which code may well contain


def default_models() -> dict[str, LLMSettings]:
    """The models of a campaign that names none."""
    return (
        {"main": LLMSettings(provider="gemini")} if _first_set(_VARIABLES["gemini"]) or _uses_vertex() else {}
    )


def keys_found() -> dict[str, bool]:
    return {name: bool(_first_set((name,))) for names in _VARIABLES.values() for name in names}


def key_variable(name: str, settings: LLMSettings) -> str | None:
    """The variable that holds a model's key, or None if it may need none."""
    names = (settings.api_key_env,) if settings.api_key_env else _VARIABLES.get(settings.provider, ())
    if found := _first_set(names):
        key = os.environ[found].strip()
        if not (key.isascii() and key.isprintable()):
            raise UsageError(f"{found} holds characters that no key has")
    elif names and (settings.api_key_env or not _may_need_no_key(settings)):
        raise UsageError(f"llm '{name}' needs a key: set {names[-1]}")
    return found


class Redactor:
    """Servers echo keys, and coding agents read the environment."""

    def __init__(self, *models: LLMSettings) -> None:
        named = {model.api_key_env for model in models}
        secrets = [value for name, value in os.environ.items() if name in named or _SECRET_NAME.search(name)]
        for model in models:
            secrets += re.findall(r"[:=]([^:=/@&]+)(?=[@&]|$)", model.base_url or "")
        self._secrets = [secret.strip() for secret in secrets if len(secret.strip()) >= _SHORTEST_SECRET]

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text

    def line(self, message: object) -> str:
        return " ".join(self(str(message)).split())[:300]


def _may_need_no_key(settings: LLMSettings) -> bool:
    if settings.provider == "gemini":
        return _uses_vertex()
    return bool(settings.base_url or os.environ.get(f"{settings.provider.upper()}_BASE_URL"))


def _first_set(names: tuple[str, ...]) -> str | None:
    return next((name for name in names if os.environ.get(name, "").strip()), None)


def _uses_vertex() -> bool:
    return os.environ.get("GOOGLE_GENAI_USE_VERTEXAI", "").lower() in ("1", "true")
