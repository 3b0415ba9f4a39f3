"""The settings of one language model."""

import re
import shlex
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from evolve.config.values import ANY_CASE, Amount, Count, Seconds, Section, choice_or_plug_in, fault_at

Command = Annotated[
    str, BeforeValidator(lambda value: shlex.join(map(str, value)) if isinstance(value, list) else value)
]

_CALLED = {"model", "timeout", "concurrency", "price", "wait"}
_SERVED = _CALLED | {"base_url", "api_key_env", "temperature", "max_tokens", "thinking"}
_KEYS = {
    "gemini": _SERVED,
    "openai": _SERVED,
    "anthropic": _SERVED - {"temperature"},
    "command": _CALLED | {"command"},
    "external": {"model"},
    "replay": {"campaign"},
}
_PLUG_IN_KEYS = _SERVED - {"api_key_env"}
_REQUIRED = {"openai": "model", "anthropic": "model", "command": "command", "replay": "campaign"}


class Price(Section):
    """US dollars for a million tokens."""

    input: Amount
    output: Amount


class LLMSettings(Section):
    provider: Annotated[str, choice_or_plug_in(*_KEYS)] = "gemini"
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
    def _fits_provider(self) -> Self:
        if idle := self.model_fields_set - {"provider"} - _KEYS.get(self.provider, _PLUG_IN_KEYS):
            raise fault_at(min(idle), f"has no effect with provider: {self.provider}")
        if (key := _REQUIRED.get(self.provider)) and not getattr(self, key):
            raise ValueError(f"provider: {self.provider} needs a {key}")
        if self.provider == "openai" and isinstance(self.thinking, int):
            raise fault_at("thinking", "provider: openai takes a level such as low or high, not a number")
        if self.base_url and not re.match(r"https?://\S", self.base_url):
            raise fault_at("base_url", "must start with http:// or https://")
        if self.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise fault_at("api_key_env", "must be the upper-case name of a variable, not the key itself")
        return self
