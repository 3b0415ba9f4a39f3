"""What a provider does, and the ways in which it fails."""

import re
import time
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Protocol


@dataclass(frozen=True)
class Completion:
    text: str
    fault: str | None = None  # why the text cannot be trusted; it is billed all the same
    input_tokens: int = 0
    cached_tokens: int = 0  # among the input tokens
    output_tokens: int = 0  # thinking included
    cache_write_tokens: int = 0  # among the input tokens


class ProviderError(Exception):
    """A request failed. `status` is the HTTP status, or None if there was no proper answer."""

    def __init__(self, message: str, status: int | None = None, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class Unreachable(ProviderError):
    """No server answered."""


class Unavailable(Exception):
    """The model cannot serve for now: an outage, or a quota that will not clear soon."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class QuotaSpent(Unavailable):
    def __init__(self, message: str) -> None:
        super().__init__(f"its quota is used up: {message}", retry_after=3600)


class Provider(Protocol):
    async def complete(self, prompt: str, stable: int) -> Completion:
        """Make one request, with no retries. The first `stable` characters are worth caching."""

    async def probe(self) -> None:
        """Make a request that needs the key and costs nothing."""

    async def close(self) -> None: ...


def seconds(text: str | None) -> float | None:
    """A server's delay: "34.07s", "20" or an HTTP date."""
    if text and re.fullmatch(r"\d+(\.\d*)?s?", text):
        return float(text.removesuffix("s"))
    date = parsedate_tz(text) if text else None
    return max(0, mktime_tz(date) - time.time()) if date else None


def field(value: Any, *names: str) -> Any:
    """SDKs validate nothing, so any part of a response may be missing."""
    for name in names:
        value = getattr(value, name, None)
    return value
