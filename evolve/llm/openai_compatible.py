"""Any server that speaks OpenAI's chat completions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import openai

from evolve.config import LLMSettings
from evolve.llm.provider import Completion, ProviderError, QuotaSpent, Unreachable, field, seconds
from evolve.records import CUT_OFF

_FAULTS = {"length": CUT_OFF, "content_filter": "the reply was blocked"}


class OpenAICompatible:
    def __init__(self, settings: LLMSettings, model: str, key: str | None) -> None:
        self._client = openai.AsyncOpenAI(
            api_key=key or "none", base_url=settings.base_url, timeout=settings.timeout, max_retries=0
        )
        # OpenAI's reasoning models refuse max_tokens, and Ollama ignores its successor.
        limit = "max_completion_tokens" if self._client.base_url.host == "api.openai.com" else "max_tokens"
        options = {
            "temperature": settings.temperature,
            limit: settings.max_tokens,
            "reasoning_effort": settings.thinking,
        }
        self._options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self._options["model"] = model

    async def complete(self, prompt: str, stable: int) -> Completion:
        with _translated_errors():
            response = await self._client.chat.completions.create(
                messages=[{"role": "user", "content": prompt}], **self._options
            )
        if isinstance(response, str):  # how the SDK returns HTML
            raise ProviderError(f"the server's answer is not JSON: {response[:80]!r}")
        choice = (getattr(response, "choices", None) or [None])[0]
        text = field(choice, "message", "content")
        return Completion(
            text=text if isinstance(text, str) else "",
            fault=_FAULTS.get(field(choice, "finish_reason")),
            input_tokens=field(response, "usage", "prompt_tokens") or 0,
            cached_tokens=field(response, "usage", "prompt_tokens_details", "cached_tokens") or 0,
            output_tokens=field(response, "usage", "completion_tokens") or 0,
        )

    async def probe(self) -> None:
        with _translated_errors():
            await self._client.get("/models", cast_to=object)

    async def close(self) -> None:
        await self._client.close()


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except openai.APIStatusError as error:
        message = str(
            error.body.get("message", error.message) if isinstance(error.body, dict) else error.message
        )
        if error.code == "insufficient_quota":
            raise QuotaSpent(message) from None
        delay = seconds(error.response.headers.get("retry-after"))
        raise ProviderError(message, error.status_code, retry_after=delay) from None
    except (openai.APITimeoutError, ValueError) as error:
        raise ProviderError(f"{type(error).__name__}: {error}") from None
    except openai.APIConnectionError as error:
        raise Unreachable(str(error.__cause__ or error)) from None
