"""What a provider does, and the ways in which it fails."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Completion:
    text: str
    fault: str | None = None  # why the text cannot be trusted; it is billed all the same
    input_tokens: int = 0
    cached_tokens: int = 0  # among the input tokens
    output_tokens: int = 0  # thinking included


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


class Provider(Protocol):
    async def complete(self, prompt: str) -> Completion:
        """Make one request, with no retries."""

    async def probe(self) -> None:
        """Make a request that needs the key and costs nothing."""

    async def close(self) -> None: ...


def seconds(text: str | None) -> float | None:
    """A server's delay, such as "34.07s" or "20"."""
    try:
        return float((text or "").removesuffix("s"))
    except ValueError:
        return None
