"""The settings of one LLM."""

import re
import shlex
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from evolve.config.values import ANY_CASE, Amount, Count, Seconds, Section, choice_or_plug_in, error_at

Command = Annotated[
    str, BeforeValidator(lambda value: shlex.join(map(str, value)) if isinstance(value, list) else value)
]

_COMMON_KEYS = {"model", "timeout", "concurrency", "price", "wait"}
_HTTP_KEYS = _COMMON_KEYS | {"base_url", "api_key_env", "temperature", "max_tokens", "thinking"}
_KEYS_BY_PROVIDER = {
    "gemini": _HTTP_KEYS,
    "openai": _HTTP_KEYS,
    "anthropic": _HTTP_KEYS - {"temperature"},
    "command": _COMMON_KEYS | {"command"},
    "external": {"model"},
    "replay": {"campaign"},
}
_PLUG_IN_KEYS = _HTTP_KEYS - {"api_key_env"}
_REQUIRED_KEY = {"openai": "model", "anthropic": "model", "command": "command", "replay": "campaign"}


class Price(Section):
    """US dollars for a million tokens."""

    input: Amount
    output: Amount


class LLMSettings(Section):
    """One entry under `llm`. Which keys it takes depends on its provider."""

    provider: Annotated[str, choice_or_plug_in(*_KEYS_BY_PROVIDER)] = "gemini"
    model: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    command: Command | None = None
    campaign: str | None = None
    temperature: Amount | None = None
    max_tokens: Count | None = None
    thinking: Annotated[int | str, ANY_CASE] | None = None
    timeout: Seconds = 1800
    concurrency: Count = 4
    price: Price | None = None
    wait: Seconds | None = None

    @property
    def is_called(self) -> bool:
        """Whether a run sends it prompts."""
        return self.provider not in ("external", "replay")

    @model_validator(mode="after")
    def _check_provider_keys(self) -> Self:
        allowed = {"provider", *_KEYS_BY_PROVIDER.get(self.provider, _PLUG_IN_KEYS)}
        if unused := self.model_fields_set - allowed:
            raise error_at(min(unused), f"has no effect with provider: {self.provider}")
        if (key := _REQUIRED_KEY.get(self.provider)) and not getattr(self, key):
            raise ValueError(f"provider: {self.provider} needs a {key}")
        if self.provider == "openai" and isinstance(self.thinking, int):
            raise error_at("thinking", "provider: openai takes a level such as low or high, not a number")
        if self.base_url and not re.match(r"https?://\S", self.base_url):
            raise error_at("base_url", "must start with http:// or https://")
        if self.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise error_at("api_key_env", "must be the upper-case name of a variable, not the key itself")
        return self
