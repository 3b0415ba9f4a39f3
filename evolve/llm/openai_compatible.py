"""The provider for any server with OpenAI's chat completions, and for OpenAI's Responses API."""

import re
from typing import Any

import openai

from evolve.config import LLMSettings
from evolve.core.conversation import Conversation
from evolve.core.records import CUT_OFF
from evolve.llm.provider import ProviderError, ReplyBuffer, lookup, server_error
from evolve.llm.streams import events, translated_errors

_FAULTS = {"length": CUT_OFF, "max_output_tokens": CUT_OFF, "content_filter": "the reply was blocked"}
_OPENAI_HOSTS = (".openai.com", ".azure.com")


class OpenAICompatible:
    """Streams replies through OpenAI's SDK, and adapts its requests to what the server accepts."""

    def __init__(self, settings: LLMSettings, model: str, key: str | None) -> None:
        self._client = openai.AsyncOpenAI(
            api_key=key or "none", base_url=settings.base_url, timeout=settings.timeout, max_retries=0
        )
        self._settings = settings
        self._model = model
        # OpenAI's reasoning models refuse max_tokens, and Ollama ignores its successor.
        is_openai = self._client.base_url.host.endswith(_OPENAI_HOSTS)
        self._limit_name = "max_completion_tokens" if is_openai else "max_tokens"
        self._asks_for_usage = True
        self._uses_responses = False

    async def stream(self, conversation: Conversation, reply: ReplyBuffer) -> None:
        while True:
            dialect = self._dialect()
            try:
                with translated_errors(openai):
                    return await (self._respond if self._uses_responses else self._chat)(conversation, reply)
            except ProviderError as error:
                if error.status in (400, 404, 422):
                    self._adapt_to(str(error))
                if reply.has_begun or self._dialect() == dialect:
                    raise

    def _dialect(self) -> object:
        return self._limit_name, self._asks_for_usage, self._uses_responses

    def _adapt_to(self, refusal: str) -> None:
        """Change to the form of request that a refusal asks for. A refused request is not billed."""
        if re.search(r"v1/responses|Responses API", refusal):
            self._uses_responses = True
        elif "stream_options" in refusal:
            self._asks_for_usage = False
        elif "max_completion_tokens" in refusal:
            self._limit_name = "max_completion_tokens"

    async def _chat(self, conversation: Conversation, reply: ReplyBuffer) -> None:
        options = {
            "temperature": self._settings.temperature,
            self._limit_name: self._settings.max_tokens,
            "reasoning_effort": self._settings.thinking,
            "stream_options": {"include_usage": True} if self._asks_for_usage else None,
        }
        stream = await self._client.chat.completions.create(
            model=self._model,
            messages=_messages(conversation),
            stream=True,
            **_without_none(options),
        )
        async for chunk in events(stream, reply, self._settings.timeout):
            choice = lookup(chunk, "choices", 0)
            message = lookup(choice, "delta") or lookup(choice, "message")
            reply.parts.append(_text(lookup(message, "content")))
            thinking = lookup(message, "reasoning") or lookup(message, "reasoning_content")
            reply.thinking_characters += len(_text(thinking))
            if usage := lookup(chunk, "usage"):
                _record_usage(usage, "prompt", "completion", reply)
            if (finish := lookup(choice, "finish_reason")) == "error" or lookup(choice, "error"):
                raise server_error(lookup(choice, "error") or "the model failed in mid-reply", None)
            if finish:
                reply.finish(_FAULTS.get(finish))

    async def _respond(self, conversation: Conversation, reply: ReplyBuffer) -> None:
        options = {
            "temperature": self._settings.temperature,
            "max_output_tokens": self._settings.max_tokens,
            "reasoning": {"effort": self._settings.thinking} if self._settings.thinking else None,
        }
        stream = await self._client.responses.create(
            model=self._model,
            input=_messages(conversation),
            stream=True,
            store=False,
            **_without_none(options),
        )
        async for event in events(stream, reply, self._settings.timeout):
            if usage := lookup(event, "response", "usage"):
                _record_usage(usage, "input", "output", reply)
            match lookup(event, "type"):
                case "response.output_text.delta":
                    reply.parts.append(_text(lookup(event, "delta")))
                case "response.completed" | "response.incomplete":
                    reply.finish(_FAULTS.get(lookup(event, "response", "incomplete_details", "reason")))
                case "response.failed" | "error":
                    raise server_error(lookup(event, "response") or event, None)

    async def probe(self) -> None:
        with translated_errors(openai):
            await self._client.get("/models", cast_to=object)

    async def close(self) -> None:
        await self._client.close()


def _messages(conversation: Conversation) -> list[Any]:
    return [{"role": role, "content": text} for role, text in conversation.with_roles()]


def _without_none(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _text(content: Any) -> str:
    """Return the text of content, which some servers send as a list of parts."""
    if isinstance(content, list):
        return "".join(_text(lookup(part, "text")) for part in content)
    return content if isinstance(content, str) else ""


def _record_usage(usage: Any, inputs: str, outputs: str, reply: ReplyBuffer) -> None:
    """Copy the counts of tokens, which the two APIs name differently."""
    reply.input_tokens = lookup(usage, f"{inputs}_tokens") or 0
    reply.cached_tokens = lookup(usage, f"{inputs}_tokens_details", "cached_tokens") or 0
    reply.cache_write_tokens = lookup(usage, f"{inputs}_tokens_details", "cache_write_tokens") or 0
    stated = lookup(usage, f"{outputs}_tokens") or 0
    reasoning = lookup(usage, f"{outputs}_tokens_details", "reasoning_tokens") or 0
    # Some servers leave reasoning out of the output tokens. It then shows in the total, or by being larger.
    beyond_input = (lookup(usage, "total_tokens") or 0) - reply.input_tokens
    reply.output_tokens = max(beyond_input, stated + reasoning if reasoning > stated else stated)
