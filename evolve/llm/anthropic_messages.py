"""The provider for Anthropic's Messages API."""

import re
from typing import Any

import anthropic
from anthropic.types import TextBlockParam

from evolve.config import LLMSettings
from evolve.core.conversation import Conversation
from evolve.core.records import CUT_OFF
from evolve.llm.provider import ProviderError, ReplyBuffer, lookup
from evolve.llm.streams import events, translated_errors

_FAULTS = {
    "max_tokens": CUT_OFF,
    "model_context_window_exceeded": CUT_OFF,
    "refusal": "the reply was blocked",
}
_MAX_TOKENS = 64_000  # the API has no default
_LOWER_MAXIMUM = re.compile(r"max_tokens: \d+ > (\d+)")


class AnthropicMessages:
    """Streams replies through Anthropic's SDK, and marks the prompt's shared prefix for caching."""

    def __init__(self, settings: LLMSettings, model: str, key: str | None) -> None:
        self._client = anthropic.AsyncAnthropic(
            api_key=key or "none", base_url=settings.base_url, timeout=settings.timeout, max_retries=0
        )
        self._settings = settings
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

    async def stream(self, conversation: Conversation, reply: ReplyBuffer) -> None:
        try:
            await self._request(conversation, reply)
        except ProviderError as error:
            # An older model writes less than our default, and its refusal says how much.
            if self._settings.max_tokens or not (maximum := _LOWER_MAXIMUM.search(str(error))):
                raise
            self._options["max_tokens"] = int(maximum[1])
            await self._request(conversation, reply)

    async def _request(self, conversation: Conversation, reply: ReplyBuffer) -> None:
        usage: dict[str, int] = {}
        with translated_errors(anthropic):
            stream = await self._client.messages.create(
                messages=_messages(conversation), stream=True, **self._options
            )
            async for event in events(stream, reply, self._settings.timeout):
                message = lookup(event, "message") or event
                for block in lookup(message, "content") or [lookup(event, "delta")]:
                    reply.parts.append(lookup(block, "text") or "")
                    reply.thinking_characters += len(lookup(block, "thinking") or "")
                usage |= {name: count for name, count in (lookup(message, "usage") or {}).items() if count}
                _record_usage(usage, reply)
                if stop := lookup(lookup(event, "delta") or message, "stop_reason"):
                    reply.finish(_FAULTS.get(stop))

    async def probe(self) -> None:
        with translated_errors(anthropic):
            await self._client.get("/v1/models", cast_to=object)

    async def close(self) -> None:
        await self._client.close()


def _record_usage(usage: dict[str, int], reply: ReplyBuffer) -> None:
    reply.cached_tokens = usage.get("cache_read_input_tokens", 0)
    reply.cache_write_tokens = usage.get("cache_creation_input_tokens", 0)
    reply.input_tokens = usage.get("input_tokens", 0) + reply.cached_tokens + reply.cache_write_tokens
    reply.output_tokens = usage.get("output_tokens", 0)


def _messages(conversation: Conversation) -> list[Any]:
    (_, first), *later = conversation.with_roles()
    messages = [{"role": "user", "content": _blocks(first, conversation.stable)}]
    return messages + [{"role": role, "content": text} for role, text in later]


def _blocks(prompt: str, stable: int) -> list[TextBlockParam]:
    """Split a prompt at the mark up to which it may be cached. The API refuses an empty block."""
    if not stable or not prompt[stable:].strip():
        return [{"type": "text", "text": prompt}]
    return [
        {"type": "text", "text": prompt[:stable], "cache_control": {"type": "ephemeral"}},
        {"type": "text", "text": prompt[stable:]},
    ]
