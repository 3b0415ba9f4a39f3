"""Calls an LLM through its provider, with retries and prices."""

import os
from asyncio import get_running_loop, sleep, wait_for
from dataclasses import replace

from evolve.config import LLMSettings, is_plug_in
from evolve.core.conversation import Conversation
from evolve.core.errors import UsageError
from evolve.core.limits import REPLY_BYTES, excess
from evolve.llm import prices
from evolve.llm.keys import Redactor, key_variable
from evolve.llm.local import CommandProvider, FunctionProvider
from evolve.llm.provider import (
    Completion,
    Provider,
    ProviderError,
    QuotaSpent,
    ReplyBuffer,
    RequestLost,
    RequestRefused,
    Unavailable,
    Unreachable,
)
from evolve.utils.plugins import Plugins

DEFAULT_GEMINI = "gemini-helium"
_RETRY_SECONDS = (1, 2, 4, 8, 16, 32)
_LONGEST_WAIT = 300
_PROBE_SECONDS = 20
_CHARACTERS_PER_TOKEN = 3  # code has short tokens, and a guess should err on the high side
_TOKENS_PER_SECOND = 50  # that a model is taken to have written while its reply did not arrive
_BILLABLE_AFTER_SECONDS = 30  # a request that fails later than this may be billed
_QUOTA_PAUSE = 3600


class LLMClient:
    """One LLM of the settings. This is the only layer that retries."""

    def __init__(self, name: str, settings: LLMSettings, plugins: Plugins | None = None) -> None:
        self.name = name
        self.id = settings.model or (DEFAULT_GEMINI if settings.provider == "gemini" else settings.provider)
        self.settings = settings
        self.retrying = True  # a run that is stopping clears this
        self._key_variable = key_variable(name, settings)
        self._redact = Redactor(settings)
        self._provider = self._connect(plugins or Plugins())
        probe = self.cost(Completion("", input_tokens=1000, output_tokens=1000))
        self.is_priced, self.is_free = probe is not None, probe == 0

    def _connect(self, plugins: Plugins) -> Provider:
        settings = self.settings
        key = os.environ[self._key_variable].strip() if self._key_variable else None
        if is_plug_in(settings.provider):
            return FunctionProvider(settings, plugins)
        if settings.provider == "command":
            return CommandProvider(settings)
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
                raise self._settings_error(error) from None
        except TimeoutError:
            pass

    async def complete(self, conversation: Conversation) -> Completion:
        """Return the model's reply. Only failures that cannot have been billed are retried.

        Raises RequestLost, RequestRefused, Unavailable once the retries are used up, and UsageError if the
        settings are to blame.
        """
        waits = iter(_RETRY_SECONDS)
        while True:
            try:
                return await self._request(conversation)
            except UsageError as error:
                raise UsageError(f"llm '{self.name}': {self._redact.line(error)}") from None
            except ProviderError as error:
                await self._wait_or_raise(error, next(waits, None))

    async def _request(self, conversation: Conversation) -> Completion:
        reply, clock = ReplyBuffer(), get_running_loop().time
        began, prompt = clock(), conversation.as_text()
        try:
            await self._provider.stream(conversation, reply)
            if not reply.is_finished:
                raise ProviderError("the stream ended before the reply did")
        except (ProviderError, TimeoutError) as error:
            if not reply.is_finished:  # or else only its count of tokens is missing
                seconds, is_silent = clock() - began, isinstance(error, TimeoutError)
                was_slow = seconds > _BILLABLE_AFTER_SECONDS and not isinstance(error, Unreachable)
                if not (reply.has_begun or is_silent or was_slow):
                    raise
                cause = f"nothing came for {self.settings.timeout:g} s" if is_silent else error
                raise RequestLost(self._redact.line(cause), self._estimate(reply, prompt, seconds)) from None
        return self._completion(reply, prompt)

    async def _wait_or_raise(self, error: ProviderError, wait: float | None) -> None:
        """Sleep before the next retry, or raise if a retry cannot help."""
        message = self._redact.line(error)
        if isinstance(error, QuotaSpent):
            raise Unavailable(f"its quota is used up: {message}", _QUOTA_PAUSE) from None
        if error.status in (400, 413, 422):
            raise RequestRefused(f"the server refused the request: {message}") from None
        if error.status in (401, 403, 404):
            raise self._settings_error(error) from None
        if wait is not None and (error.retry_after or 0) <= _LONGEST_WAIT:
            left = wait if error.retry_after is None else error.retry_after
            while left > 0 and self.retrying:
                await sleep(min(left, 1))
                left -= 1
            if self.retrying:
                return
        raise Unavailable(message, error.retry_after) from None

    def _completion(self, reply: ReplyBuffer, prompt: str) -> Completion:
        """Return a reply as it is stored. Unreported tokens are estimated, or no limit would hold."""
        text = "".join(reply.parts)
        too_large = excess(text, REPLY_BYTES)
        return Completion(
            text=self._redact(text[: 2 * REPLY_BYTES])[:REPLY_BYTES],
            fault=f"the reply {too_large}, so only its start is kept" if too_large else reply.fault,
            input_tokens=reply.input_tokens or len(prompt) // _CHARACTERS_PER_TOKEN,
            cached_tokens=reply.cached_tokens,
            output_tokens=reply.output_tokens or _tokens_seen(reply),
            cache_write_tokens=reply.cache_write_tokens,
        )

    def _estimate(self, reply: ReplyBuffer, prompt: str, seconds: float) -> Completion:
        """Return what came of a lost request, with the tokens that it may be billed for."""
        by_time = int(seconds * _TOKENS_PER_SECOND)
        unseen = min(by_time, self.settings.max_tokens or by_time)
        written = max(reply.output_tokens, _tokens_seen(reply), unseen)
        return replace(self._completion(reply, prompt), output_tokens=written)

    def cost(self, completion: Completion) -> float | None:
        """Return the cost in US dollars, or None if the model's price is unknown."""
        return prices.cost(completion, self.settings, self.id)

    async def close(self) -> None:
        """Close the provider's connections."""
        await self._provider.close()

    def _settings_error(self, error: ProviderError) -> UsageError:
        if error.status == 404:
            cause = f"the server does not know the model '{self.id}', or the address is wrong"
        elif self._key_variable:
            cause = f"the server refused the key in {self._key_variable}"
        else:
            cause = "the server wants a key; name the variable that holds it in api_key_env"
        return UsageError(f"llm '{self.name}': {cause} ({self._redact.line(error)})")


def _tokens_seen(reply: ReplyBuffer) -> int:
    return (sum(map(len, reply.parts)) + reply.thinking_characters) // _CHARACTERS_PER_TOKEN
