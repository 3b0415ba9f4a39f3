"""The real SDKs, against a local server that misbehaves as real ones do."""

import asyncio
import socket
import time
from email.utils import formatdate

import pytest
from support.llm_server import KEY, LLMServer, Raw, anthropic_reply, gemini_reply, in_turn, openai_reply

from evolve import UsageError
from evolve.config import LLMSettings
from evolve.llm import Completion, Model, Unavailable, default_models

every_sdk = pytest.mark.parametrize("provider", ["gemini", "openai", "anthropic"])


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The waits between retries, which are recorded and not served."""
    served = []

    async def record(seconds):
        served.append(seconds)

    monkeypatch.setenv("TEST_KEY", KEY)
    monkeypatch.setattr("evolve.llm.model.sleep", record)
    return served


def complete(settings, stable=0):
    async def call():
        model = Model("main", LLMSettings(**settings))
        try:
            await model.check()
            return await model.complete("Hello", stable)
        finally:
            await model.close()

    return asyncio.run(call())


def answered_by(provider, *answers):
    with LLMServer(in_turn(*answers)) as server:
        return complete(server.settings(provider))


def error(status, message="No.", **more):
    return {"error": {"code": status, "message": message, **more}}


@every_sdk
def test_thinking_is_billed_but_not_part_of_the_reply(provider):
    assert answered_by(provider, "Hi") == Completion("Hi", None, input_tokens=1000, output_tokens=200)


def test_only_what_the_user_set_is_sent():
    with LLMServer(lambda prompt: "Hi") as server:
        complete(server.settings("gemini"))
        complete(server.settings("gemini", temperature=0.5, max_tokens=9, thinking="LOW"))
        complete(server.settings("openai"))
        complete(server.settings("openai", temperature=0, max_tokens=9, thinking="low"))
    plain_gemini, gemini, plain_openai, openai = server.requests
    assert not {"temperature", "maxOutputTokens", "thinkingConfig"} & set(
        plain_gemini.get("generationConfig", {})
    )
    assert (gemini["generationConfig"]["temperature"], gemini["generationConfig"]["maxOutputTokens"]) == (
        0.5,
        9,
    )
    assert list(gemini["generationConfig"]["thinkingConfig"].values()) == ["LOW"]
    assert set(plain_openai) == {"messages", "model"}
    assert (openai["temperature"], openai["max_tokens"], openai["reasoning_effort"]) == (0, 9, "low")


@pytest.mark.parametrize(
    ("provider", "answer", "fault"),
    [
        ("gemini", gemini_reply("half of", "MAX_TOKENS"), "cut off"),
        ("gemini", gemini_reply("", "RECITATION"), "blocked (RECITATION)"),
        ("gemini", Raw(200, {"promptFeedback": {"blockReason": "SAFETY"}}), "prompt was blocked (SAFETY)"),
        ("gemini", Raw(400, error(400, "Too long.")), "Too long."),
        ("openai", openai_reply("half of", "length"), "cut off"),
        ("openai", Raw(400, error(400, "Too long.")), "Too long."),
        ("anthropic", anthropic_reply("half of", "max_tokens"), "cut off"),
        ("anthropic", anthropic_reply("", "refusal"), "blocked"),
    ],
)
def test_a_reply_that_cannot_be_trusted_says_why(provider, answer, fault):
    assert fault in answered_by(provider, answer).fault


@pytest.mark.parametrize(
    "body", [{}, {"choices": []}, {"choices": [{"message": {"content": None}}], "usage": None}]
)
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_missing_fields_make_an_empty_reply_whose_prompt_is_still_counted(provider, body):
    assert answered_by(provider, Raw(200, body)) == Completion("", input_tokens=1)


def test_anthropic_is_told_what_to_cache_and_its_cached_tokens_are_priced():
    answer = anthropic_reply("Hi", cache_read_input_tokens=10_000, cache_creation_input_tokens=2000)
    with LLMServer(lambda prompt: answer) as server:
        settings = server.settings("anthropic", model="claude-sonnet-4-5", thinking="high")
        completion = complete(settings, stable=2)
    [request] = server.requests
    assert request["messages"][0]["content"] == [
        {"type": "text", "text": "He", "cache_control": {"type": "ephemeral"}},
        {"type": "text", "text": "llo"},
    ]
    assert (request["thinking"], request["output_config"]) == ({"type": "adaptive"}, {"effort": "high"})
    usd = (1000 * 3 + 10_000 * 0.3 + 2000 * 3.75 + 200 * 15) / 1e6
    assert Model("main", LLMSettings(**settings)).cost(completion) == pytest.approx(usd)


@every_sdk
def test_outages_and_html_are_retried_by_one_layer(provider, waits):
    assert answered_by(provider, Raw(503, error(503)), Raw(200, "<html>Proxy</html>"), "Hi").text == "Hi"
    assert sum(waits) == 1 + 2


def test_the_servers_delay_is_honoured(waits):
    answered_by("gemini", Raw(429, error(429, details=[{"retryDelay": "34.07s"}])), "Hi")
    answered_by("openai", Raw(429, error(429), {"Retry-After": 20}), "Hi")
    answered_by("anthropic", Raw(529, error(529), {"Retry-After": 7}), "Hi")
    assert sum(waits) == pytest.approx(34.07 + 20 + 7)


def test_a_delay_too_long_to_wait_out_becomes_the_length_of_the_pause(waits):
    in_two_hours = formatdate(time.time() + 7200, usegmt=True)
    with pytest.raises(Unavailable) as caught:
        answered_by("openai", Raw(429, error(429), {"Retry-After": in_two_hours}))
    assert caught.value.retry_after == pytest.approx(7200, abs=100)
    assert not waits


@pytest.mark.parametrize(
    ("provider", "status", "body"),
    [
        ("gemini", 429, error(429, details=[{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}])),
        ("openai", 429, {"error": {"code": "insufficient_quota", "message": "Pay."}}),
        ("openai", 402, error(402)),
        ("anthropic", 400, error(400, "Your credit balance is too low.")),
    ],
)
def test_a_quota_that_will_not_clear_is_not_retried(provider, status, body, waits):
    with pytest.raises(Unavailable, match="quota"):
        answered_by(provider, Raw(status, body))
    assert not waits


@every_sdk
def test_a_long_outage_makes_the_model_unavailable(provider):
    with pytest.raises(Unavailable, match="Down"):
        answered_by(provider, *[Raw(500, error(500, "Down"))] * 7)


@every_sdk
def test_a_wrong_key_is_named_but_never_shown(provider, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "the-wrong-secret")
    with pytest.raises(UsageError, match="refused the key in TEST_KEY") as caught:
        answered_by(provider)
    assert "the-wrong-secret" not in str(caught.value)


@every_sdk
def test_an_unknown_model_is_named(provider):
    with pytest.raises(UsageError, match="does not know the model"):
        answered_by(provider, Raw(404, error(404)))


@every_sdk
def test_a_server_that_is_not_running_is_named(provider):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(UsageError, match=f"cannot reach {url}"):
            complete({"provider": provider, "model": "m", "base_url": url, "api_key_env": "TEST_KEY"})


@pytest.mark.parametrize(
    ("provider", "variable"),
    [("gemini", "GEMINI_API_KEY"), ("openai", "OPENAI_API_KEY"), ("anthropic", "ANTHROPIC_API_KEY")],
)
def test_a_missing_key_is_named(provider, variable):
    with pytest.raises(UsageError, match=f"set {variable}"):
        Model("main", LLMSettings(provider=provider, model="m"))


def test_gemini_is_the_default_once_a_key_is_set(monkeypatch):
    assert default_models() == {}
    monkeypatch.setenv("GEMINI_API_KEY", KEY)
    assert default_models()["main"].provider == "gemini"


@pytest.mark.parametrize(
    ("settings", "usd"),
    [
        ({"provider": "gemini"}, pytest.approx(0.003)),
        ({"provider": "openai", "model": "local-model"}, None),
        ({"provider": "openai", "model": "local-model", "price": {"input": 1, "output": 10}}, 0.003),
    ],
)
def test_replies_are_priced(settings, usd):
    model = Model("main", LLMSettings(**settings, api_key_env="TEST_KEY"))
    assert model.cost(Completion("", input_tokens=1000, output_tokens=200)) == usd
