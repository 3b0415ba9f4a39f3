"""Computes what a reply costs."""

import os
import re
from urllib.parse import urlsplit

from evolve.config import LLMSettings
from evolve.llm.provider import Completion

_CACHE_WRITE_FACTOR = 1.25
# Nobody can run these at home, so a server that offers one passes the request on to its vendor.
_CLOSED_MODELS = re.compile(r"([\w-]+/)?(gpt-\d|o\d|claude-|gemini-|grok-)")


def cost(completion: Completion, settings: LLMSettings, model: str) -> float | None:
    """Return the cost in US dollars, or None if the model's price is unknown."""
    if price := settings.price:
        inputs = completion.input_tokens + (_CACHE_WRITE_FACTOR - 1) * completion.cache_write_tokens
        return (inputs * price.input + completion.output_tokens * price.output) / 1e6
    if settings.provider == "command":
        return None  # an agent uses far more tokens than are in its prompt and its reply
    from genai_prices import Usage, calc_price

    cached = min(completion.cached_tokens, completion.input_tokens)
    usage = Usage(
        input_tokens=completion.input_tokens,
        cache_read_tokens=cached,
        cache_write_tokens=min(completion.cache_write_tokens, completion.input_tokens - cached),
        output_tokens=completion.output_tokens,
    )
    model = model.removeprefix("models/")
    if not (seller := _seller(settings, model)):
        return None
    try:
        return float(calc_price(usage, model, provider_id=seller).total_price)
    except LookupError:
        return None


def _seller(settings: LLMSettings, model: str) -> str | None:
    """Return whose price list applies. An open model on a server that is not a known host's has none."""
    from genai_prices.data_snapshot import get_snapshot

    if settings.provider == "gemini":
        return "google"
    address = settings.base_url or os.environ.get(f"{settings.provider.upper()}_BASE_URL")
    if not address and settings.provider in ("openai", "anthropic"):
        return settings.provider
    if (urlsplit(address or "").hostname or "").endswith(".api.openai.com"):
        return "openai"
    providers = get_snapshot().providers
    if host := next(
        (provider for provider in providers if re.match(provider.api_pattern, address or "")), None
    ):
        return host.id
    if not (closed := _CLOSED_MODELS.match(model)):
        return None
    if closed[1]:
        return "openrouter"
    return next(
        (
            provider.id
            for provider in providers
            if provider.model_match and provider.model_match.is_match(model)
        ),
        None,
    )
