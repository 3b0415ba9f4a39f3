"""The provider for Gemini."""

import math
import re
from asyncio import wait_for
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import httpx2
from google import genai
from google.genai import errors, types

from evolve.config import LLMSettings
from evolve.core.conversation import Conversation
from evolve.core.records import CUT_OFF
from evolve.llm.provider import ProviderError, ReplyBuffer, server_error
from evolve.llm.streams import transport_error

_TOKENS_PER_REQUEST = 65_536  # a longer reply goes on in a further request
_MOST_REQUESTS = 4  # where max_tokens is not set
_THINKING_MODELS = re.compile(r"gemini-(?!1\.|2\.0)")


class Gemini:
    """Streams replies through google-genai, and continues a long one in further requests."""

    def __init__(self, settings: LLMSettings, model: str, key: str | None) -> None:
        self._model = model
        # The SDK would send its own timeout to the server, as a deadline for the whole reply.
        self._timeout = settings.timeout
        # Left alone, the SDK turns to aiohttp wherever that is installed, and raises its errors instead.
        self._http = httpx2.AsyncClient(timeout=None)
        options = types.HttpOptions(base_url=settings.base_url, httpx_async_client=self._http)
        self._client = genai.Client(api_key=key, http_options=options)
        self._most_requests = max(_MOST_REQUESTS, math.ceil((settings.max_tokens or 0) / _TOKENS_PER_REQUEST))
        self._config = types.GenerateContentConfig(
            temperature=settings.temperature,
            max_output_tokens=settings.max_tokens,
            thinking_config=_thinking(settings.thinking, model),
            automatic_continuation=False,  # it has no bound, and every request is billed
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
        )

    async def stream(self, conversation: Conversation, reply: ReplyBuffer) -> None:
        token = None
        for _ in range(self._most_requests):
            with _translated_errors():
                token = await self._request(conversation, token, reply)
            if not token:
                return
        reply.finish(CUT_OFF)

    async def _request(
        self, conversation: Conversation, token: bytes | None, reply: ReplyBuffer
    ) -> bytes | None:
        """Add one request's part of the reply, and return the continuation token if there is more."""
        config, earlier = self._config.model_copy(update={"continuation_token": token}), replace(reply)
        request = self._client.aio.models.generate_content_stream(
            model=self._model, contents=_contents(conversation), config=config
        )
        chunks, next_token, finish = await wait_for(request, self._timeout), None, None
        while chunk := await wait_for(anext(chunks, None), self._timeout):
            for part in chunk.parts or []:
                if part.thought:
                    reply.thinking_characters += len(part.text or "")
                else:
                    reply.parts.append(part.text or "")
            if usage := chunk.usage_metadata:  # each is this request's total so far
                written = (usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0)
                reply.input_tokens = earlier.input_tokens + (usage.prompt_token_count or 0)
                reply.cached_tokens = earlier.cached_tokens + (usage.cached_content_token_count or 0)
                reply.output_tokens = earlier.output_tokens + written
            if chunk.prompt_feedback and chunk.prompt_feedback.block_reason:
                reply.finish(f"the prompt was blocked ({chunk.prompt_feedback.block_reason.value})")
            for candidate in chunk.candidates or []:
                next_token = candidate.continuation_token or next_token
                finish = candidate.finish_reason or finish
        if finish == types.FinishReason.CONTINUATION and next_token:
            return next_token
        if finish:
            reply.finish(_fault(finish))
        return None

    async def probe(self) -> None:
        with _translated_errors():
            await self._client.aio.models.get(model=self._model)

    async def close(self) -> None:
        await self._client.aio.aclose()
        await self._http.aclose()


def _contents(conversation: Conversation) -> list[types.ContentUnion]:
    return [
        types.Content(role="user" if role == "user" else "model", parts=[types.Part(text=text)])
        for role, text in conversation.with_roles()
    ]


def _thinking(setting: int | str | None, model: str) -> types.ThinkingConfig | None:
    """Return the thinking settings.

    They ask for summaries, which are free, and keep long thinking from timing out as silence.
    """
    if isinstance(setting, str):
        return types.ThinkingConfig(
            include_thoughts=True, thinking_level=types.ThinkingLevel(setting.upper())
        )
    if setting is None and not _THINKING_MODELS.search(model):
        return None
    return types.ThinkingConfig(include_thoughts=setting != 0, thinking_budget=setting)


def _fault(finish: types.FinishReason) -> str | None:
    if finish in (types.FinishReason.MAX_TOKENS, types.FinishReason.CONTINUATION):
        return CUT_OFF
    return None if finish == types.FinishReason.STOP else f"the reply was blocked ({finish.value})"


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except errors.APIError as error:
        delay = re.search(r"'retryDelay': '([^']+)'", str(error.details))
        is_wrong_key = re.search("API_KEY_INVALID|API key not valid", str(error.details))  # sent as a 400
        raise server_error(error.details, 401 if is_wrong_key else error.code, delay and delay[1]) from None
    except httpx2.RequestError as error:
        raise transport_error(error) from None
    except ValueError as error:  # a 200 that is not the JSON it should be
        raise ProviderError(f"{type(error).__name__}: {error}") from None
