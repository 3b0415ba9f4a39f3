"""Gemini, through google-genai."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

import httpx2
from google import genai
from google.genai import errors, types

from evolve.config import LLMSettings
from evolve.llm.provider import Completion, ProviderError, QuotaSpent, Unreachable, seconds
from evolve.records import CUT_OFF


class Gemini:
    def __init__(self, settings: LLMSettings, model: str, key: str | None) -> None:
        self._model = model
        options = types.HttpOptions(
            base_url=settings.base_url,
            timeout=int(settings.timeout * 1000),
            # Left alone, the SDK turns to aiohttp wherever that is installed, and raises its errors instead.
            httpx_async_client=httpx2.AsyncClient(),
        )
        self._http = options.httpx_async_client
        self._client = genai.Client(api_key=key, http_options=options)
        self._config = types.GenerateContentConfig(
            temperature=settings.temperature,
            max_output_tokens=settings.max_tokens,
            thinking_config=_thinking(settings.thinking),
            automatic_continuation=False,  # it has no bound, and every request is billed
            automatic_function_calling=types.AutomaticFunctionCallingConfig(disable=True),
        )

    async def complete(self, prompt: str, stable: int) -> Completion:
        with _translated_errors():
            response = await self._client.aio.models.generate_content(
                model=self._model, contents=prompt, config=self._config
            )
        usage = response.usage_metadata or types.GenerateContentResponseUsageMetadata()
        return Completion(
            text="".join(part.text or "" for part in response.parts or [] if not part.thought),
            fault=_fault(response),
            input_tokens=usage.prompt_token_count or 0,
            cached_tokens=usage.cached_content_token_count or 0,
            output_tokens=(usage.candidates_token_count or 0) + (usage.thoughts_token_count or 0),
        )

    async def probe(self) -> None:
        with _translated_errors():
            await self._client.aio.models.get(model=self._model)

    async def close(self) -> None:
        await self._client.aio.aclose()
        if self._http:
            await self._http.aclose()


def _thinking(setting: int | str | None) -> types.ThinkingConfig | None:
    if isinstance(setting, str):
        return types.ThinkingConfig(thinking_level=types.ThinkingLevel(setting.upper()))
    return None if setting is None else types.ThinkingConfig(thinking_budget=setting)


def _fault(response: types.GenerateContentResponse) -> str | None:
    if response.prompt_feedback and response.prompt_feedback.block_reason:
        return f"the prompt was blocked ({response.prompt_feedback.block_reason.value})"
    finish = response.candidates[0].finish_reason if response.candidates else None
    if finish in (types.FinishReason.MAX_TOKENS, types.FinishReason.CONTINUATION):
        return CUT_OFF
    return None if finish in (None, types.FinishReason.STOP) else f"the reply was blocked ({finish.value})"


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except errors.APIError as error:
        details, message = json.dumps(error.details, default=str), str(error.message or error.status)
        if error.code == 429 and re.search(r"PerDay|limit: 0\b", details):
            raise QuotaSpent(message) from None
        delay = re.search(r'"retryDelay": "([^"]+)"', details)
        status = (
            401 if re.search("API_KEY_INVALID|API key not valid", details) else error.code
        )  # sent as a 400
        raise ProviderError(message, status, retry_after=seconds(delay[1] if delay else None)) from None
    except httpx2.ConnectError as error:
        raise Unreachable(str(error)) from None
    except (httpx2.RequestError, ValueError) as error:  # ValueError: a 200 that is not the JSON it should be
        raise ProviderError(f"{type(error).__name__}: {error}") from None
