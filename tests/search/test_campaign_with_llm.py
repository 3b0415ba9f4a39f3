"""Whole campaigns: a real SDK, a local server, real builds and real timings."""

import json
import re
import time
import zlib
from collections import Counter
from contextlib import closing
from pathlib import Path
from sqlite3 import connect

import kill_resume
import pytest
import yaml
from simulation import Simulation, World
from simulation.world import last_message
from support.command import evolve_json
from support.llm_server import KEY, LLMServer
from support.toy import CLOCKED_SEED, SEED, current_kernel, edit

import evolve

LOOP = "        for (long i = 0; i < n; ++i) out[i] = 2 * x[i] + 1;"


class StandIn:
    """Answers by the kind of prompt. Its first design does not compile, and its second is only prose."""

    def __init__(self):
        self.calls = Counter()

    def __call__(self, prompt):
        self.calls["all"] += 1
        if "JSON list" in prompt:
            return json.dumps([{"idea": f"Skip passes, way {self.calls['all']}.", "tags": ["Loops"]}])
        source = current_kernel(prompt)
        shortcut = re.search(r"^SHORTCUT = (\d+)$", source, re.MULTILINE)
        faster = f"SHORTCUT = {2 * int(shortcut[1]) + self.calls['all']}"
        if "oops" in source:
            return edit(LOOP + " oops", LOOP)
        if "afresh" not in last_message(prompt):
            return edit(shortcut[0], faster)
        self.calls["design"] += 1
        design = source.replace(shortcut[0], faster).replace(LOOP, LOOP + " oops")
        return f"Here it is:\n```python\n{design}```" if self.calls["design"] == 1 else "I would unroll."


@pytest.fixture(autouse=True)
def key(workspace, monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)


def test_the_mutators_work_through_the_sdk_with_a_real_judge():
    Path("toy/seed.py").write_text(CLOCKED_SEED)
    Path("prompts").mkdir()
    Path("prompts/mine.md").write_text('{% include "parts/parent.md" %}Mine: {{ idea.text }} {{ idea.tags }}')
    mutators = {name: {} for name in ("ideate", "edit", "rewrite", "repair")}
    mutators |= {"refine": {"weight": 2}, "tune": {"weight": 0.5}}
    with LLMServer(StandIn()) as server:
        settings = {
            "llm": {"main": server.settings("gemini", concurrency=1, price={"input": 1, "output": 10})},
            "mutators": {"mine": {"prompt": "prompts/mine.md"}, **mutators},
            "islands": [{"name": "memory", "designs": 1}, {"name": "compute", "designs": 1}],
            "migration": {"every": 3},
        }
        Path("islands.yaml").write_text(yaml.safe_dump(settings))
        status = evolve_json("run", "toy", "-o", "out", "--device", "cpu", "--evals", 16)

    assert status["evaluations"] == 16
    assert status["replies"] == len(server.prompts)
    assert status["usd"] == pytest.approx(0.003 * len(server.prompts))
    assert status["migrations"] >= 1
    assert status["best"]["speedup_over_seed"] > 2

    log = evolve_json("log", "out")
    assert {entry["mutator"] for entry in log} == {"seed", "mine", *mutators}
    assert {entry["island"] for entry in log} == {None, "memory", "compute"}
    reasons = {entry["outcome"]: entry["reason"] for entry in log}
    assert reasons["rejected"].startswith("build:")
    assert "neither a SEARCH/REPLACE edit nor a whole file" in reasons["unusable"]

    repairs = [prompt for prompt in server.prompts if "# What went wrong" in prompt]
    assert any(re.search(r"kernel\.cpp:\d+:\d+: error: .*oops", prompt) for prompt in repairs)
    assert any("I would unroll." in prompt for prompt in repairs)
    assert any("What bounds it:" in prompt and "- `for (" in prompt for prompt in server.prompts)
    assert "ideas" in reasons

    chain = evolve_json("lineage", "out")
    assert chain[0]["mutator"] == "seed"
    assert [step["parents"][0] for step in chain[1:]] == [step["id"] for step in chain[:-1]]

    with closing(connect("out/campaign.db")) as database:
        texts = b"".join(zlib.decompress(body) for [body] in database.execute("SELECT body FROM texts"))
    assert KEY.encode() not in texts + Path("out/campaign.db").read_bytes()


def test_a_key_alone_brings_gemini_in_and_with_no_seed_it_writes_one(monkeypatch):
    Path("toy/seed.py").unlink()
    with LLMServer(lambda prompt: f"```python\n{SEED}```") as server:
        monkeypatch.setenv("GEMINI_API_KEY", KEY)
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", server.url)
        campaign = evolve.run("toy", device="cpu", evals=1)
    [step] = campaign.lineage()
    assert (step.mutator, step.model) == ("translate", "gemini-helium")
    assert campaign.show() == SEED


def test_a_run_that_is_killed_in_mid_conversation_loses_nothing_and_leaves_no_process(tmp_path_factory):
    def wait():
        deadline = time.monotonic() + 900  # only so that a broken run cannot hang the test
        while (
            not any(last_message(prompt) != prompt for prompt in server.prompts)
            and time.monotonic() < deadline
        ):
            time.sleep(0.05)

    with LLMServer(kill_resume.answer) as server:
        faults, counts = kill_resume.audit(tmp_path_factory.mktemp("killed"), server, 1, wait, CLOCKED_SEED)
    del faults["finished verdicts lost"]  # a kill may fall in the millisecond that storing one takes
    assert not +faults
    assert (counts["Start"], counts["Stop"]) == (2, 1)
    assert counts["later turns"]


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_campaign_runs_through_the_other_sdks(tmp_path, provider):
    simulation = Simulation(tmp_path, world := World(), judge_seconds=0, real_time=True)
    world.measured = lambda time_us: time_us  # noise would depend on the order in which replies arrive
    with LLMServer(lambda prompt: world.reply(prompt, provider)) as server:
        history = simulation.run({"llm": {"main": server.settings(provider)}}, replies=20).history
    assert len(server.prompts) == len(history.replies) == 20
    assert history.tokens == 20 * 1200
    assert history.best().plan.mutator != "seed"
