"""Reads the streams and errors of OpenAI's and Anthropic's SDKs, which are built alike."""

import json
from asyncio import wait_for
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import httpx2

from evolve.llm.provider import ProviderError, ReplyBuffer, Unreachable, lookup, server_error


async def events(stream: Any, reply: ReplyBuffer, timeout: float) -> AsyncIterator[Any]:
    """Yield each event as JSON. A proxy that does not stream sends the whole reply as one.

    Raises TimeoutError if no event comes in time. Keep-alives do not count: a gateway may send them for ever.
    """
    async with stream:
        if "event-stream" in stream.response.headers.get("content-type", ""):
            while (event := await wait_for(anext(stream, None), timeout)) is not None:
                yield event.to_dict(warnings=False)
            return
        body = await wait_for(stream.response.aread(), timeout)
    try:
        whole = json.loads(body)
    except ValueError:
        raise ProviderError(f"the server's answer is not JSON: {body[:80]!r}") from None
    if lookup(whole, "error"):
        raise server_error(whole, None)
    yield whole
    reply.finish(reply.fault)


@contextmanager
def translated_errors(sdk: ModuleType) -> Iterator[None]:
    """Raise an SDK's exceptions as ProviderError or TimeoutError."""
    try:
        yield
    except sdk.APIStatusError as error:
        delay = error.response.headers.get("retry-after")
        raise server_error(error.body or error.message, error.status_code, delay) from None
    except (sdk.APIConnectionError, httpx2.RequestError) as error:
        raise transport_error(error if isinstance(error, httpx2.RequestError) else error.__cause__) from None
    except sdk.APIError as error:
        raise server_error(error.body or error.message, None) from None
    except ValueError as error:
        raise ProviderError(f"{type(error).__name__}: {error}") from None


def transport_error(error: BaseException | None) -> Exception:
    """Return what to raise for a failure of the connection."""
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
        return Unreachable(str(error) or type(error).__name__)
    if isinstance(error, httpx2.TimeoutException):
        return TimeoutError()
    return ProviderError(f"{type(error).__name__}: {error}")
