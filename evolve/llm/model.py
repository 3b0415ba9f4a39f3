"""A named model: its provider, the one layer of retries, and its price."""

import os
from asyncio import sleep, wait_for
from dataclasses import replace

from evolve.config import LLMSettings, is_plug_in
from evolve.errors import UsageError
from evolve.limits import REPLY_BYTES, excess
from evolve.llm.keys import Redactor, key_variable
from evolve.llm.local import Command, Function
from evolve.llm.provider import Completion, Provider, ProviderError, QuotaSpent, Unavailable, Unreachable
from evolve.plugins import Plugins

DEFAULT_GEMINI = "gemini-4-hydrogen"
_RETRY_SECONDS = (1, 2, 4, 8, 16, 32)
_LONGEST_WAIT = 300
_PROBE_SECONDS = 20
_CHARACTERS_IN_A_TOKEN = 3  # code has short tokens, and a guess should err on the dear side


class Model:
    def __init__(self, name: str, settings: LLMSettings, plugins: Plugins | None = None) -> None:
        self.name = name
        self.id = settings.model or (DEFAULT_GEMINI if settings.provider == "gemini" else settings.provider)
        self.settings = settings
        self.retrying = True  # a run that is stopping clears this
        self._variable = key_variable(name, settings)
        self._redact = Redactor(settings)
        self._provider = self._connect(plugins or Plugins())
        probe = self.cost(Completion("", input_tokens=1000, output_tokens=1000))
        self.is_priced, self.is_free = probe is not None, probe == 0

    def _connect(self, plugins: Plugins) -> Provider:
        settings = self.settings
        key = os.environ[self._variable].strip() if self._variable else None
        if is_plug_in(settings.provider):
            return Function(settings, plugins)
        if settings.provider == "command":
            return Command(settings)
        try:
            if settings.provider == "gemini":
                from evolve.llm.gemini import Gemini

                return Gemini(settings, self.id, key)
            if settings.provider == "anthropic":
                from evolve.llm.anthropic_messages import AnthropicMessages

                return AnthropicMessages(settings, self.id, key)
            from evolve.llm.openai_compatible import OpenAICompatible

            return OpenAICompatible(settings, self.id, key)
        except ModuleNotFoundError as error:
            package = "google-genai" if settings.provider == "gemini" else settings.provider
            raise UsageError(f"llm '{self.name}' needs a package: pip install {package}") from error

    async def check(self) -> None:
        """Find a wrong key or address before anything is spent. Not every server knows the request."""
        try:
            await wait_for(self._provider.probe(), _PROBE_SECONDS)
        except Unreachable as error:
            where = self.settings.base_url or "its server"
            raise UsageError(self._redact.line(f"llm '{self.name}' cannot reach {where}: {error}")) from None
        except ProviderError as error:
            # A 403 may only mean that this key is not allowed to list models.
            if error.status == 401 or (error.status == 403 and self.settings.provider == "gemini"):
                raise self._refusal(error) from None
        except (TimeoutError, Unavailable):
            pass

    async def complete(self, prompt: str, stable: int = 0) -> Completion:
        """Raises Unavailable once retries are used up, and UsageError if the settings are to blame."""
        waits = iter(_RETRY_SECONDS)
        while True:
            try:
                return self._for_the_record(await self._provider.complete(prompt, stable), prompt)
            except Unavailable as error:
                raise Unavailable(self._redact.line(error), error.retry_after) from None
            except UsageError as error:
                raise UsageError(f"llm '{self.name}': {self._redact.line(error)}") from None
            except ProviderError as error:
                if error.status in (400, 413, 422):
                    return Completion("", fault=f"the server refused the request: {self._redact.line(error)}")
                await self._wait_out(error, next(waits, None))

    async def _wait_out(self, error: ProviderError, wait: float | None) -> None:
        if error.status in (401, 403, 404):
            raise self._refusal(error) from None
        if error.status == 402:
            raise QuotaSpent(self._redact.line(error)) from None
        if wait is not None and (error.retry_after or 0) <= _LONGEST_WAIT:
            left = wait if error.retry_after is None else error.retry_after
            while left > 0 and self.retrying:
                await sleep(min(left, 1))
                left -= 1
            if self.retrying:
                return
        raise Unavailable(self._redact.line(error), error.retry_after) from None

    def _for_the_record(self, completion: Completion, prompt: str) -> Completion:
        """Where no tokens are reported they are estimated, or no limit would ever be reached."""
        too_large = excess(completion.text, REPLY_BYTES)
        return replace(
            completion,
            text=self._redact(completion.text[: 2 * REPLY_BYTES])[:REPLY_BYTES],
            fault=f"the reply {too_large}, so only its start is kept" if too_large else completion.fault,
            input_tokens=completion.input_tokens or len(prompt) // _CHARACTERS_IN_A_TOKEN,
            output_tokens=completion.output_tokens or len(completion.text) // _CHARACTERS_IN_A_TOKEN,
        )

    def cost(self, completion: Completion) -> float | None:
        """In US dollars; None if the model's price is unknown."""
        if price := self.settings.price:
            return (completion.input_tokens * price.input + completion.output_tokens * price.output) / 1e6
        if self.settings.provider == "command":
            return None  # an agent uses far more tokens than are in its prompt and its reply
        from genai_prices import Usage, calc_price

        usage = Usage(
            input_tokens=completion.input_tokens,
            cache_read_tokens=min(completion.cached_tokens, completion.input_tokens),
            cache_write_tokens=completion.cache_write_tokens,
            output_tokens=completion.output_tokens,
        )
        try:
            provider = "google" if self.settings.provider == "gemini" else None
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
        return UsageError(f"llm '{self.name}': {cause} ({self._redact.line(error)})")
