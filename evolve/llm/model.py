"""A named model: its provider, its key, the one layer of retries, and its price."""

import os
from asyncio import sleep, wait_for
from dataclasses import replace

from evolve.config import LLMSettings
from evolve.errors import UsageError
from evolve.llm.provider import Completion, Provider, ProviderError, Unavailable, Unreachable

DEFAULT_GEMINI = "gemini-4-hydrogen"
_GEMINI_KEYS = ("GOOGLE_API_KEY", "GEMINI_API_KEY")  # in the SDK's order
_RETRY_SECONDS = (1, 2, 4, 8, 16, 32)
_LONGEST_WAIT = 300
_PROBE_SECONDS = 20


def default_models() -> dict[str, LLMSettings]:
    """The models of a campaign that names none."""
    return {"main": LLMSettings(provider="gemini")} if _first_set(_GEMINI_KEYS) or _uses_vertex() else {}


def keys_found() -> dict[str, bool]:
    return {name: bool(_first_set((name,))) for name in (*_GEMINI_KEYS, "OPENAI_API_KEY")}


class Model:
    def __init__(self, name: str, settings: LLMSettings) -> None:
        self.name = name
        self.id = settings.model or DEFAULT_GEMINI
        self.concurrency = settings.concurrency
        self._settings = settings
        self._variable = self._find_key()
        self._key = os.environ[self._variable].strip() if self._variable else None
        self._provider = self._connect()

    def _find_key(self) -> str | None:
        """The variable that holds the key, or None if the server may need none."""
        settings = self._settings
        names: tuple[str, ...]
        if settings.api_key_env:
            names, optional = (settings.api_key_env,), False
        elif settings.provider == "gemini":
            names, optional = _GEMINI_KEYS, _uses_vertex()
        else:
            names, optional = (
                ("OPENAI_API_KEY",),
                bool(settings.base_url or os.environ.get("OPENAI_BASE_URL")),
            )
        if not _first_set(names) and not optional:
            raise UsageError(f"llm '{self.name}' needs a key: set {names[-1]}")
        return _first_set(names)

    def _connect(self) -> Provider:
        if self._key and not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{self._variable} holds characters that no key has")
        try:
            if self._settings.provider == "gemini":
                from evolve.llm.gemini import Gemini

                return Gemini(self._settings, self.id, self._key)
            from evolve.llm.openai_compatible import OpenAICompatible

            return OpenAICompatible(self._settings, self.id, self._key)
        except ModuleNotFoundError as error:
            package = "google-genai" if self._settings.provider == "gemini" else "openai"
            raise UsageError(f"llm '{self.name}' needs a package: pip install {package}") from error

    async def check(self) -> None:
        """Find a wrong key or address before anything is spent. Not every server knows the request."""
        try:
            await wait_for(self._provider.probe(), _PROBE_SECONDS)
        except Unreachable as error:
            where = self._settings.base_url or "its server"
            raise UsageError(f"llm '{self.name}' cannot reach {where}: {self._redact(error)}") from None
        except ProviderError as error:
            # A 403 may only mean that this key is not allowed to list models.
            if error.status == 401 or (error.status == 403 and self._settings.provider == "gemini"):
                raise self._refusal(error) from None
        except (TimeoutError, Unavailable):
            pass

    async def complete(self, prompt: str) -> Completion:
        """Raises Unavailable once retries are used up, and UsageError if the settings are to blame."""
        waits = iter(_RETRY_SECONDS)
        while True:
            try:
                completion = await self._provider.complete(prompt)
                return replace(completion, text=self._without_key(completion.text))
            except Unavailable as error:
                raise Unavailable(self._redact(error)) from None
            except ProviderError as error:
                if error.status in (401, 403, 404):
                    raise self._refusal(error) from None
                if error.status in (400, 413, 422):
                    return Completion("", fault=f"the server refused the request: {self._redact(error)}")
                wait = next(waits, None)
                if wait is None or (error.retry_after or 0) > _LONGEST_WAIT:
                    raise Unavailable(self._redact(error)) from None
                await sleep(wait if error.retry_after is None else error.retry_after)

    def cost(self, completion: Completion) -> float | None:
        """In US dollars; None if the model's price is unknown."""
        if price := self._settings.price:
            return (completion.input_tokens * price.input + completion.output_tokens * price.output) / 1e6
        from genai_prices import Usage, calc_price

        usage = Usage(
            input_tokens=completion.input_tokens,
            cache_read_tokens=min(completion.cached_tokens, completion.input_tokens),
            output_tokens=completion.output_tokens,
        )
        try:
            provider = "google" if self._settings.provider == "gemini" else None
            return float(calc_price(usage, self.id.removeprefix("models/"), provider_id=provider).total_price)
        except LookupError:
            return None

    async def close(self) -> None:
        await self._provider.close()

    def _refusal(self, error: ProviderError) -> UsageError:
        if error.status == 404:
            cause = f"the server does not know the model '{self.id}', or the address is wrong"
        elif self._variable:
            cause = f"the server refused the key in {self._variable}"
        else:
            cause = "the server wants a key; name the variable that holds it in api_key_env"
        return UsageError(f"llm '{self.name}': {cause} ({self._redact(error)})")

    def _redact(self, error: Exception) -> str:
        return " ".join(self._without_key(str(error)).split())[:300]

    def _without_key(self, text: str) -> str:
        """Servers echo keys. A short one is a placeholder such as "none", which code may well contain."""
        return text.replace(self._key, "[key]") if self._key and len(self._key) >= 12 else text


def _first_set(names: tuple[str, ...]) -> str | None:
    return next((name for name in names if os.environ.get(name, "").strip()), None)


def _uses_vertex() -> bool:
    return os.environ.get("GOOGLE_GENAI_USE_VERTEXAI", "").lower() in ("1", "true")
