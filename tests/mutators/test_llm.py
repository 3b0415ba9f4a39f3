"""The real SDKs, against a local server that misbehaves as real ones do."""

import asyncio
import socket
import time
from dataclasses import replace
from email.utils import formatdate

import pytest
from support.llm_server import (
    KEY,
    REPLIES,
    LLMServer,
    Raw,
    Stream,
    anthropic_reply,
    gemini_reply,
    in_turn,
    openai_reply,
)

from evolve import UsageError
from evolve.config import LLMSettings
from evolve.core.conversation import Conversation
from evolve.llm import Completion, LLMClient, RequestLost, RequestRefused, Unavailable, default_models
from evolve.llm.provider import ReplyBuffer

every_sdk = pytest.mark.parametrize("provider", ["gemini", "openai", "anthropic"])


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The waits between retries, which are recorded and not served."""
    served = []

    async def record(seconds):
        served.append(seconds)

    monkeypatch.setenv("TEST_KEY", KEY)
    monkeypatch.setattr("evolve.llm.client.sleep", record)
    return served


def complete(settings, stable=0, skipped_seconds=lambda: 0, messages=("Hello",)):
    class HurriedLoop(asyncio.SelectorEventLoop):
        def time(self):
            return super().time() + skipped_seconds()

    async def call():
        model = LLMClient("main", LLMSettings(**settings))
        try:
            await model.check()
            reply = asyncio.create_task(model.complete(Conversation(messages, stable)))
            while not reply.done():  # the loop must wake to see its clock jump
                await asyncio.wait([reply], timeout=0.01)
            return reply.result()
        finally:
            await model.close()

    with asyncio.Runner(loop_factory=HurriedLoop) as runner:
        return runner.run(call())


def answered_by(provider, *answers):
    with LLMServer(in_turn(*answers)) as server:
        return complete(server.settings(provider))


def error(status, message="No.", **more):
    return {"error": {"code": status, "message": message, **more}}


@every_sdk
def test_thinking_is_billed_but_not_part_of_the_reply(provider):
    assert answered_by(provider, "Hi") == Completion("Hi", None, input_tokens=1000, output_tokens=200)


@pytest.mark.parametrize(
    ("provider", "field", "model"),
    [
        ("gemini", "contents", "model"),
        ("openai", "messages", "assistant"),
        ("anthropic", "messages", "assistant"),
    ],
)
def test_a_conversation_goes_as_its_messages(provider, field, model):
    with LLMServer(lambda prompt: "Hi") as server:
        complete(server.settings(provider), messages=("Write it.", "Here.", "It fails."))
    assert [message["role"] for message in server.requests[0][field]] == ["user", model, "user"]
    assert server.prompts[0].startswith("Write it.") and server.prompts[0].endswith("It fails.\n")


def test_only_what_the_user_set_is_sent():
    with LLMServer(lambda prompt: "Hi") as server:
        complete(server.settings("gemini"))
        complete(server.settings("gemini", temperature=0.5, max_tokens=9, thinking="LOW"))
        complete(server.settings("openai"))
        complete(server.settings("openai", temperature=0, max_tokens=9, thinking="low"))
    plain_gemini, gemini, plain_openai, openai = server.requests
    assert list(plain_gemini["generationConfig"]) == ["thinkingConfig"]
    assert list(plain_gemini["generationConfig"]["thinkingConfig"].values()) == [True]  # for summaries
    assert (gemini["generationConfig"]["temperature"], gemini["generationConfig"]["maxOutputTokens"]) == (
        0.5,
        9,
    )
    assert list(gemini["generationConfig"]["thinkingConfig"].values()) == [True, "LOW"]
    assert set(plain_openai) == {"messages", "model", "stream", "stream_options"}
    assert (openai["temperature"], openai["max_tokens"], openai["reasoning_effort"]) == (0, 9, "low")


@pytest.mark.parametrize(
    ("provider", "answer", "fault"),
    [
        ("gemini", gemini_reply("half of", "MAX_TOKENS"), "cut off"),
        ("gemini", gemini_reply("", "RECITATION"), "blocked (RECITATION)"),
        ("gemini", Stream([{"promptFeedback": {"blockReason": "SAFETY"}}]), "prompt was blocked (SAFETY)"),
        ("openai", openai_reply("half of", "length"), "cut off"),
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


@every_sdk
def test_a_reply_may_take_hours_while_it_keeps_coming(provider, monkeypatch):
    monkeypatch.setattr("evolve.llm.client.ReplyBuffer", lambda: reply)
    reply, stream = ReplyBuffer(), REPLIES[provider]("Hi").cut("closed")
    stream = Stream([*stream.events, *stream.events[-1:] * 8, *REPLIES[provider]("").events[-2:]], gap=0.01)
    with LLMServer(lambda prompt: stream) as server:
        settings = server.settings(provider, timeout=600)
        completion = complete(settings, skipped_seconds=lambda: 500 * len(reply.parts))
    assert completion == Completion("H" * 9, None, input_tokens=1000, output_tokens=200)


@every_sdk
@pytest.mark.parametrize("has_begun", [False, True])
def test_silence_loses_the_request_and_its_cost_is_estimated(provider, has_begun):
    stream = REPLIES[provider]("Hi").cut("silent") if has_begun else Stream([], "silent")
    skipped = 0

    def skip_ahead():
        nonlocal skipped
        skipped += 10 * server.silences
        return skipped

    with LLMServer(lambda prompt: stream) as server, pytest.raises(RequestLost, match="for 600 s") as lost:
        complete(server.settings(provider, timeout=600), skipped_seconds=skip_ahead)
    assert len(server.requests) == 1
    assert lost.value.estimate.output_tokens >= 600 * 50


@every_sdk
def test_keep_alives_do_not_keep_a_request_waiting_for_ever(provider):
    stream = REPLIES[provider]("Hi").cut("keep-alives")
    with LLMServer(lambda prompt: stream) as server, pytest.raises(RequestLost):
        complete(server.settings(provider, timeout=600), skipped_seconds=lambda: 10 * server.silences)


@every_sdk
@pytest.mark.parametrize("ending", ["broken", "closed"])
def test_half_a_reply_is_lost_and_not_asked_for_again_unrecorded(provider, ending):
    with pytest.raises(RequestLost) as lost:
        answered_by(provider, REPLIES[provider]("Hi").cut(ending), "Hi")
    assert lost.value.estimate.text == "H"


@pytest.mark.parametrize(
    "failure",
    [
        error(502, "Upstream failed"),
        {"choices": [{"finish_reason": "error", **error(502, "Upstream failed")}]},
    ],
)
def test_an_error_under_status_200_is_no_empty_reply(failure, waits):
    assert answered_by("openai", Raw(200, failure), Stream([failure]), "Hi").text == "Hi"
    with pytest.raises(RequestLost, match="Upstream failed"):
        answered_by("openai", Stream([*openai_reply("Hi").cut("closed").events, failure]))


@every_sdk
def test_a_refused_request_is_not_retried(provider):
    with pytest.raises(RequestRefused, match="Too long"):
        answered_by(provider, Raw(400, error(400, "Too long.")), "Hi")


def test_a_long_answer_of_geminis_is_continued_but_not_for_ever():
    part = gemini_reply("Hi", "CONTINUATION", continuationToken="bW9yZQ==")
    with LLMServer(in_turn(part, part, "!")) as server:
        assert complete(server.settings("gemini")) == Completion("HiHi!", None, 3000, 0, 600)
    assert ["bW9yZQ==" in str(request) for request in server.requests] == [False, True, True]
    assert "cut off" in answered_by("gemini", *[part] * 4).fault


@pytest.mark.parametrize(
    ("provider", "status", "refusal", "expected"),
    [
        (
            "openai",
            404,
            "This model is only supported in v1/responses.",
            {"input": [{"role": "user", "content": "Hello"}], "store": False},
        ),
        ("openai", 400, "Unknown field stream_options", {"stream_options": None}),
        ("anthropic", 400, "max_tokens: 64000 > 8192, the maximum", {"max_tokens": 8192}),
    ],
)
def test_a_request_takes_the_form_that_its_refusal_asks_for(provider, status, refusal, expected):
    with LLMServer(in_turn(Raw(status, error(status, refusal)), "Hi")) as server:
        assert complete(server.settings(provider)) == Completion("Hi", None, 1000, 0, 200)
    assert {name: server.requests[1].get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("usage", "counted"),
    [
        ({"total_tokens": 31_200}, {"output_tokens": 30_200}),
        ({"completion_tokens_details": {"reasoning_tokens": 30_000}}, {"output_tokens": 30_200}),
        ({"total_tokens": 1200, "completion_tokens_details": {"reasoning_tokens": 150}}, {}),
        ({"prompt_tokens_details": {"cache_write_tokens": 800}}, {"cache_write_tokens": 800}),
    ],
)
def test_reasoning_and_cache_writes_are_counted_once(usage, counted):
    assert answered_by("openai", openai_reply("Hi", **usage)) == replace(
        Completion("Hi", None, 1000, 0, 200), **counted
    )


def test_a_proxy_that_does_not_stream_is_understood():
    choice = {"message": {"content": [{"type": "text", "text": "Hi"}]}, "finish_reason": "stop"}
    assert answered_by("openai", Raw(200, {"choices": [choice]})).text == "Hi"
    assert answered_by("anthropic", Raw(200, {"content": [{"text": "Hi"}]})).text == "Hi"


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
    assert LLMClient("main", LLMSettings(**settings)).cost(completion) == pytest.approx(usd)


@every_sdk
def test_outages_and_html_are_retried_by_one_layer(provider, waits):
    assert answered_by(provider, Raw(503, error(503)), Raw(200, "<html>Proxy</html>"), "Hi").text == "Hi"
    assert sum(waits) == 1 + 2


def test_the_servers_delay_is_honoured(waits):
    answered_by("gemini", Raw(429, error(429, details=[{"retryDelay": "34.07s"}])), "Hi")
    answered_by("openai", Raw(429, error(429), {"Retry-After": 20}), "Hi")
    answered_by("anthropic", Raw(529, error(529), {"Retry-After": 7}), "Hi")
    answered_by("openai", Raw(402, error(402), {"Retry-After": 3}), "Hi")  # OpenRouter's short wait
    assert sum(waits) == pytest.approx(34.07 + 20 + 7 + 3)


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
        ("openai", 429, {"error": {"type": "insufficient_quota", "code": "credit_balance_exhausted"}}),
        ("openai", 429, {"error": {"code": "project_spend_limit_exceeded", "message": "Pay."}}),
        ("openai", 402, error(402)),
        ("anthropic", 429, {"error": {"type": "contract_spend_limit_reached", "message": "Pay."}}),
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
        LLMClient("main", LLMSettings(provider=provider, model="m"))


@pytest.mark.parametrize("variable", ["GEMINI_API_KEY", "GOOGLE_GENAI_USE_ENTERPRISE"])
def test_gemini_is_the_default_once_it_can_be_reached(monkeypatch, variable):
    assert default_models() == {}
    monkeypatch.setenv(variable, "true")
    assert default_models()["main"].provider == "gemini"


@pytest.mark.parametrize(
    ("settings", "usd"),
    [
        ({"provider": "gemini", "model": "gemini-4-hydrogen"}, pytest.approx(0.003)),
        ({"provider": "openai", "model": "local-model"}, None),
        ({"provider": "openai", "model": "deepseek-r1:14b", "base_url": "http://localhost:11434/v1"}, None),
        (
            {
                "provider": "openai",
                "model": "anthropic/claude-sonnet-4.5",
                "base_url": "https://openrouter.ai/api/v1",
            },
            pytest.approx(0.006),
        ),
        (
            {"provider": "openai", "model": "claude-sonnet-4-5", "base_url": "http://localhost:4000"},
            pytest.approx(0.006),
        ),
        ({"provider": "openai", "model": "local-model", "price": {"input": 1, "output": 10}}, 0.003),
    ],
)
def test_replies_are_priced(settings, usd):
    model = LLMClient("main", LLMSettings(**settings, api_key_env="TEST_KEY"))
    assert model.cost(Completion("", input_tokens=1000, output_tokens=200)) == usd


def test_the_default_model_has_a_price_so_that_dollars_can_be_limited():
    assert LLMClient("main", LLMSettings(provider="gemini", api_key_env="TEST_KEY")).is_priced
