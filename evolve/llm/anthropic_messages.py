"""Anthropic's Messages API."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anthropic
from anthropic.types import TextBlockParam

from evolve.config import LLMSettings
from evolve.llm.provider import Completion, ProviderError, QuotaSpent, Unreachable, field, seconds
from evolve.records import CUT_OFF

_FAULTS = {
    "max_tokens": CUT_OFF,
    "model_context_window_exceeded": CUT_OFF,
    "refusal": "the reply was blocked",
}
_MAX_TOKENS = 32_000  # the API has no default


class AnthropicMessages:
    def __init__(self, settings: LLMSettings, model: str, key: str | None) -> None:
        self._client = anthropic.AsyncAnthropic(
            api_key=key or "none", base_url=settings.base_url, timeout=settings.timeout, max_retries=0
        )
        self._options: dict[str, Any] = {"model": model, "max_tokens": settings.max_tokens or _MAX_TOKENS}
        if isinstance(settings.thinking, str):
            self._options |= {
                "thinking": {"type": "adaptive"},
                "output_config": {"effort": settings.thinking},
            }
        elif settings.thinking:
            self._options["thinking"] = {"type": "enabled", "budget_tokens": settings.thinking}
        elif settings.thinking == 0:
            self._options["thinking"] = {"type": "disabled"}

    async def complete(self, prompt: str, stable: int) -> Completion:
        with _translated_errors():
            response = await self._client.messages.create(
                messages=[{"role": "user", "content": _blocks(prompt, stable)}], **self._options
            )
        if isinstance(response, str):  # how the SDK returns HTML
            raise ProviderError(f"the server's answer is not JSON: {response[:80]!r}")
        fresh, read, written = (
            field(response, "usage", f"{kind}input_tokens") or 0
            for kind in ("", "cache_read_", "cache_creation_")
        )
        return Completion(
            text="".join(field(block, "text") or "" for block in field(response, "content") or []),
            fault=_FAULTS.get(field(response, "stop_reason")),
            input_tokens=fresh + read + written,
            cached_tokens=read,
            cache_write_tokens=written,
            output_tokens=field(response, "usage", "output_tokens") or 0,
        )

    async def probe(self) -> None:
        with _translated_errors():
            await self._client.get("/v1/models", cast_to=object)

    async def close(self) -> None:
        await self._client.close()


def _blocks(prompt: str, stable: int) -> list[TextBlockParam]:
    """This API caches only up to a mark, and refuses an empty block."""
    if not stable or not prompt[stable:].strip():
        return [{"type": "text", "text": prompt}]
    return [
        {"type": "text", "text": prompt[:stable], "cache_control": {"type": "ephemeral"}},
        {"type": "text", "text": prompt[stable:]},
    ]


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except anthropic.APIStatusError as error:
        details = error.body.get("error") if isinstance(error.body, dict) else None
        message = str(details.get("message") if isinstance(details, dict) else error.message)
        if "credit balance" in message or "usage limits" in message:  # sent as a 400
            raise QuotaSpent(message) from None
        delay = seconds(error.response.headers.get("retry-after"))
        raise ProviderError(message, error.status_code, retry_after=delay) from None
    except (anthropic.APITimeoutError, ValueError) as error:
        raise ProviderError(f"{type(error).__name__}: {error}") from None
    except anthropic.APIConnectionError as error:
        raise Unreachable(str(error.__cause__ or error)) from None
