"""Hooks and the command provider, with real processes and a real clock. The judge is simulated."""

import asyncio
import shlex
import subprocess
import sys
import zlib
from contextlib import closing
from pathlib import Path
from sqlite3 import connect

import pytest
from simulation import MODEL, Simulation, World
from support.toy import edit

from evolve import UsageError, run
from evolve.config import LLMSettings
from evolve.core.conversation import Conversation
from evolve.llm import LLMClient, Unavailable

pytestmark = pytest.mark.quick

SECRET = "a-secret-of-some-length"


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Simulation(tmp_path, World(), reply_seconds=0, judge_seconds=0, real_time=True)


def complete(command, **settings):
    model = LLMClient("agent", LLMSettings(provider="command", command=command, **settings))
    model.retrying = False
    return asyncio.run(model.complete(Conversation(("Hello µ" * 50_000,))))


def stored_bytes():
    with closing(connect("campaign/campaign.db")) as database:
        texts = b"".join(zlib.decompress(body) for [body] in database.execute("SELECT body FROM texts"))
    return texts + Path("campaign/campaign.db").read_bytes()


def test_the_prompt_goes_to_standard_input_and_the_reply_comes_from_standard_output():
    assert complete("echo chatter >&2; cat").text == "Hello µ" * 50_000
    assert complete([sys.executable, "-c", "print('a b')"]).text == "a b\n"


def test_a_command_that_fails_or_is_missing_says_why(caplog):
    with pytest.raises(Unavailable, match="exit status 3"):
        complete("echo Log in first >&2; exit 3")
    with pytest.raises(UsageError, match="cannot be run"):
        complete("no-such-agent")
    assert "Log in first" in caplog.text and "no-such-agent" in caplog.text


def test_a_command_that_overruns_is_recorded_as_such():
    assert complete("sleep 1000", timeout=0.1).fault == "the command was stopped after 0.1 s"


def test_a_command_and_its_children_die_with_the_run(tmp_path):
    pipe = tmp_path / "pipe"
    subprocess.run(["mkfifo", pipe], check=True)
    script = "import asyncio, sys; from evolve.utils.processes import run; asyncio.run(run(sys.argv[1], 999))"
    command = f"exec > {shlex.quote(str(pipe))}; sleep 200 & echo started; wait; echo survived"
    with subprocess.Popen([sys.executable, "-c", script, command]) as process, pipe.open() as output:
        assert output.readline() == "started\n"
        process.kill()
        assert output.read() == ""


def test_no_key_reaches_the_store_by_a_command_a_reply_an_address_or_a_hook(simulation, monkeypatch, caplog):
    monkeypatch.setenv("AGENT_API_KEY", SECRET)
    reply = edit("TRICKS = []", 'TRICKS = ["loops/0"]')
    settings = {
        "llm": {
            "agent": {"provider": "command", "command": f"echo {SECRET}; echo {shlex.quote(reply)}"},
            "spare": {"provider": "openai", "model": "m", "base_url": f"http://me:{SECRET}@127.0.0.1/v1"},
        },
        "mutators": {"edit": {}},
        "hooks": {"stop": f"echo {SECRET}; exit 1"},
    }
    assert simulation.run(settings, evals=2).history.evaluations == 2
    simulation.campaign.tell(simulation.campaign.ask(1)[0].id, f"I found {SECRET}.")
    assert "The stop hook failed: exit status 1: [key]" in caplog.text
    assert SECRET.encode() not in stored_bytes() + caplog.text.encode()
    with pytest.raises(UsageError, match=r"does not store hooks or llm\.agent\.command.*-c"):
        run("softmax", "campaign")


def test_no_key_reaches_the_store_by_an_error_or_a_path(simulation, monkeypatch, caplog):
    monkeypatch.setattr("evolve.llm.client._RETRY_SECONDS", ())
    Path("agent").write_text('echo "bad arguments: $* and $(cat own-key)" >&2; exit 1')
    Path("own-key").write_text(unknown := "the-key-in-its-own-file")
    models = {
        "agent": {"provider": "command", "command": f"sh agent --api-key {SECRET}"},
        "spare": {"provider": "openai", "model": "m", "base_url": f"http://127.0.0.1/v1/{SECRET}/openai"},
    }
    simulation.run({"llm": models, "mutators": {"edit": {}}}, evals=2)
    assert "exit status 1" in simulation.campaign.status().stopped
    assert "--api-key [key]" in caplog.text
    assert SECRET.encode() not in stored_bytes() and unknown.encode() not in stored_bytes()


def test_hooks_hear_of_the_latest_best_and_of_every_stop(simulation):
    hooks = {
        "best": 'test -s "$EVOLVE_WINNER" && echo "$EVOLVE_ID $EVOLVE_SPEEDUP" >> bests',
        "stop": 'echo "$EVOLVE_REASON" >> stops',
    }
    for _ in range(2):
        simulation.run({"hooks": hooks}, evals=30)
    best, bests = simulation.campaign.status().best, Path("bests").read_text().splitlines()
    assert bests[-1] == f"{best.id} {best.speedup:.3f}"
    assert len(set(bests)) == len(bests)
    assert Path("stops").read_text() == "the budget of 30 evaluations is spent\n" * 2

    with pytest.raises(UsageError):
        simulation.run(
            {"hooks": hooks, "llm": {"a": {"provider": "command", "command": "no-such-agent"}}}, evals=99
        )
    assert "cannot be run" in Path("stops").read_text()


def test_a_dollar_limit_or_a_shared_island_needs_a_price(simulation):
    models = {"agent": {"provider": "command", "command": "cat"}, "other": MODEL}
    with pytest.raises(UsageError, match=r"a dollar limit needs the price.*llm\.agent, set price"):
        simulation.run({"llm": models}, usd=1)
    with pytest.raises(UsageError, match="sharing an island needs the price"):
        simulation.run({"llm": models, "islands": [{"llm": ["agent", "other"]}]})
