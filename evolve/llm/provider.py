"""The interface of an LLM provider, and the ways in which a request fails."""

import re
import time
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Protocol

from evolve.core.conversation import Conversation

_SPENT_CREDIT = re.compile(
    r"insufficient_quota|credit.balance|spend(ing)?.(limit|cap)|usage limits|billing_error"
    r"|credits are depleted|PerDay|limit: 0\b"
)


@dataclass(frozen=True)
class Completion:
    """A whole reply, with the tokens that it is billed for."""

    text: str
    fault: str | None = None  # why the text cannot be trusted; it is billed all the same
    input_tokens: int = 0
    cached_tokens: int = 0  # among the input tokens
    output_tokens: int = 0  # thinking included
    cache_write_tokens: int = 0  # among the input tokens


@dataclass
class ReplyBuffer:
    """What has arrived of a reply. A provider fills it, so that even a broken stream can be counted."""

    parts: list[str] = field(default_factory=list)
    thinking_characters: int = 0
    is_finished: bool = False
    fault: str | None = None
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def has_begun(self) -> bool:
        return bool(any(self.parts) or self.thinking_characters)

    def finish(self, fault: str | None = None) -> None:
        """Mark the reply as complete. `fault` says why its text cannot be trusted."""
        self.is_finished, self.fault = True, fault


class ProviderError(Exception):
    """A request failed. `status` is the HTTP status, or None if there was no proper answer."""

    def __init__(self, message: str, status: int | None = None, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class Unreachable(ProviderError):
    """No server answered."""


class QuotaSpent(ProviderError):
    """The credit or a daily quota is used up."""


class Unavailable(Exception):
    """The model cannot serve for now: an outage, or a quota that will not clear soon."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RequestRefused(Exception):
    """The server will not take this request. Either the prompt or a setting is to blame."""


class RequestLost(Exception):
    """No whole reply came, though the model may have worked on it. `estimate` is what may be billed."""

    def __init__(self, message: str, estimate: Completion) -> None:
        super().__init__(message)
        self.estimate = estimate


class Provider(Protocol):
    """Talks to one kind of LLM service."""

    async def stream(self, conversation: Conversation, reply: ReplyBuffer) -> None:
        """Make one request, with no retries.

        Raises ProviderError, or TimeoutError after the settings' `timeout` of silence.
        """

    async def probe(self) -> None:
        """Make a request that needs the key and costs nothing."""

    async def close(self) -> None:
        """Release any connections."""


def server_error(body: Any, status: int | None, retry_after: str | None = None) -> ProviderError:
    """Return the error that a server's JSON describes. One inside a stream has its status in `code`."""
    details = lookup(body, "error") or body
    message, code = str(lookup(details, "message") or details), lookup(details, "code")
    if status in (None, 200):
        status = code if isinstance(code, int) else None
    delay = _seconds(retry_after)
    is_spent = delay is None if status == 402 else _SPENT_CREDIT.search(str(body))
    if is_spent:
        return QuotaSpent(message, status)
    if status == 403 and lookup(details, "metadata", "reasons"):  # OpenRouter's moderation, and no wrong key
        status = 400
    return ProviderError(message, status, retry_after=delay)


def lookup(value: Any, *keys: str | int) -> Any:
    """Return a nested part of some JSON, or None. SDKs validate nothing, so any part may be missing."""
    try:
        for key in keys:
            value = value[key]
    except (LookupError, TypeError):
        return None
    return value


def _seconds(text: str | None) -> float | None:
    """Read a server's delay: "34.07s", "20" or an HTTP date."""
    if text and re.fullmatch(r"\d+(\.\d*)?s?", text):
        return float(text.removesuffix("s"))
    date = parsedate_tz(text) if text else None
    return max(0, mktime_tz(date) - time.time()) if date else None
