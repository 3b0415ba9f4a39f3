"""Nothing is spent or sent unasked. The judge is simulated, and so is the model unless a server is named."""

import json
from pathlib import Path

import pytest
from simulation import MODEL, Simulation, World
from support.llm_server import KEY, LLMServer, Raw

from evolve import UsageError
from evolve.campaign import RunRequest
from evolve.campaign.setup.launch import run_campaign

REPLY_USD = 0.003
ONE_AT_A_TIME = {"llm": {"main": {**MODEL, "concurrency": 1}}, "mutators": {"edit": {}}}


def resume(simulation, settings=None, **limits):
    """As `evolve run DIR` does."""
    spec = RunRequest(simulation.campaign.folder, settings=settings, limits=limits).resolve()
    return simulation.play(run_campaign(spec, simulation.stop, simulation.open, None))


def write_settings(path, **more):
    Path(path).write_text(json.dumps({**ONE_AT_A_TIME, **more}))
    return Path(path)


@pytest.mark.parametrize(("name", "each"), [("usd", REPLY_USD), ("tokens", 1200), ("replies", 1)])
def test_a_limit_stays_with_the_campaign_until_it_is_changed(simulation, name, each):
    simulation.run(ONE_AT_A_TIME, **{name: 5 * each})
    resume(simulation)
    resume(simulation, evals=50)
    resume(simulation, ONE_AT_A_TIME)
    assert len(simulation.calls) == 5
    resume(simulation, **{name: 8 * each})
    resume(simulation)
    assert len(simulation.calls) == 8
    assert simulation.campaign.status().limits == {name: 8 * each}


def test_an_edited_settings_file_is_not_passed_over(simulation):
    simulation.run(file := write_settings("mine.yaml", budget={"replies": 9}), evals=3)
    write_settings(file, budget={"replies": 4})
    with pytest.raises(UsageError, match=r"mine\.yaml has changed.*-c mine\.yaml.*-c .*campaign"):
        resume(simulation)
    assert len(simulation.calls) < 4
    resume(simulation, file)
    assert len(simulation.calls) == 4
    write_settings(file, budget={"replies": 99})
    resume(simulation, simulation.campaign.folder)
    assert len(simulation.calls) == 4


def test_settings_beside_the_problem_are_never_passed_over_for_a_hosted_model(workspace, monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", KEY)
    Path("toy/islands.yaml").write_text("llm: {agent: {provider: external}}")
    with pytest.raises(UsageError, match=r"add -c toy/islands\.yaml"):
        RunRequest("toy").resolve()
    assert list(RunRequest("toy", settings=Path("toy/islands.yaml")).resolve().config.settings.llm) == [
        "agent"
    ]


def test_a_lost_request_is_charged_and_repeated_once(simulation):
    simulation.reply_seconds = 10_000
    ending = simulation.run(ONE_AT_A_TIME, evals=50)
    prompts = [prompt for _, _, prompt in simulation.calls]
    assert len(prompts) == 6 and prompts[::2] == prompts[1::2]
    assert "3 prompts in a row failed" in ending.reason
    status = simulation.campaign.status()
    assert status.lost_requests + status.replies == 6
    assert status.usd > 6 * 1800 * 50 * MODEL["price"]["output"] / 1e6


def test_a_lost_request_is_not_repeated_beyond_the_budget(simulation):
    simulation.reply_seconds = 10_000
    simulation.run(ONE_AT_A_TIME, usd=1)
    resume(simulation)
    assert len(simulation.calls) == 1


@pytest.mark.parametrize("answered", [0, 2])
def test_a_setting_that_the_server_refuses_ends_the_run_with_an_error(tmp_path, monkeypatch, answered):
    monkeypatch.setenv("TEST_KEY", KEY)
    simulation = Simulation(tmp_path, world := World(), judge_seconds=0, real_time=True)
    refusal = Raw(400, {"error": {"message": "Unsupported value: temperature"}})

    def answer(prompt):
        return world.reply(prompt, "") if len(server.prompts) <= answered else refusal

    with LLMServer(answer) as server, pytest.raises(UsageError, match="Unsupported value: temperature"):
        simulation.run({**ONE_AT_A_TIME, "llm": {"main": server.settings("openai", concurrency=1)}})
    assert len(server.prompts) == answered + (3 if answered else 1)
