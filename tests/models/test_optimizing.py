"""The sharing of a budget, on simulated campaigns."""

import json
from pathlib import Path

import pytest
from support.toy import PROBLEM, edit

import evolve
from evolve.campaign import RunRequest
from evolve.core.source import fingerprint
from evolve.models.manifest import Bottleneck, Manifest, Subject
from evolve.models.optimize import OptimizeOptions, optimize

pytestmark = pytest.mark.quick

FOLDER = Path("model")


@pytest.fixture
def model(simulation, simulated_runs):
    def write(seedless=(), **parts):
        """Each part has its time and its floor."""
        problems = []
        for name, (time_us, floor_us) in parts.items():
            (FOLDER / name).mkdir(parents=True)
            (FOLDER / name / "problem.py").write_text(PROBLEM)
            if name not in seedless:
                (FOLDER / name / "seed.py").write_text(simulation.world.seed_kernel)
            problems.append(
                Bottleneck(name, None, "", fingerprint(PROBLEM), (), (), time_us, floor_us, 1, ())
            )
        Manifest(Subject("example", "tiny"), "cuda", "", 1000, 5, tuple(problems)).write(FOLDER)

    return write


def run(settings=None, **limits):
    result = optimize(FOLDER, OptimizeOptions(settings, None, limits))
    return result, {problem.problem: problem for problem in result.problems}


def test_the_budget_goes_where_the_model_can_gain_most(model, simulated_runs):
    model(small=(30, 3), near_floor=(500, 495), large=(400, 40), tiny=(0.1, 0))
    result, parts = run(evals=60)
    assert simulated_runs[0] == "large"
    assert parts["large"].evaluations > parts["small"].evaluations
    assert parts["tiny"].evaluations == 0
    assert sum(part.evaluations for part in parts.values()) == 60
    assert result.stopped == "the budget of 60 evaluations is spent"
    saved = sum(1000 * part.share * (1 - 1 / max(1, part.speedup or 1)) for part in parts.values())
    assert result.predicted == pytest.approx(1000 / (1000 - saved)) and saved > 0


def test_it_resumes_and_counts_what_earlier_runs_spent(model, simulated_runs):
    model(a=(400, 40), b=(300, 30))
    first, _ = run(evals=20)
    simulated_runs.clear()
    assert run(evals=20)[0] == first
    assert not simulated_runs
    assert sum(part.evaluations for part in run(evals=50)[1].values()) == 50


def test_a_limit_on_replies_stays_with_the_folder(model, simulation):
    model(a=(400, 40), b=(300, 30), c=(1, 0.9))
    run(replies=12)
    run()
    run(evals=500)
    assert len(simulation.calls) == 12


def test_dollars_are_one_budget_too(model):
    model(a=(400, 40), b=(300, 30), c=(200, 20))
    _, parts = run(usd=0.06, evals=400)
    assert 0.05 < sum(part.usd for part in parts.values()) <= 0.06 + 1e-9
    assert all(part.usd for part in parts.values())


def test_it_moves_on_at_a_stall_or_near_the_roofline(model, simulation):
    model(stalling=(400, 40))
    simulation.world.true_us = lambda source: 50.0
    simulation.world.measured = lambda time_us: time_us
    result, parts = run(evals=1000)
    assert (result.stopped, parts["stalling"].evaluations < 100) == ("no problem has more to try", True)
    assert parts["stalling"].done.endswith("in a row brought no new best")
    model(quick=(400, 40))
    simulation.world.true_us = lambda source: 10.5
    assert run(evals=1000)[1]["quick"].done == "it is at 95% of the roofline"


def test_with_no_llm_a_problem_with_no_seed_is_passed_over(model):
    model(seedless=["own"], own=(600, 60), known=(100, 10))
    Path("islands.yaml").unlink()
    _, parts = run(evals=100)
    assert parts["own"].done == "it has no seed, so it needs an LLM"
    assert parts["known"].done == "every setting of the knobs has been tried"


def test_told_replies_are_judged_by_the_next_run_with_the_same_settings(model):
    model(a=(400, 40), b=(300, 30))
    agent = {"llm": {"agent": {"provider": "external"}}, "mutators": {"edit": {}}}
    Path("agent.yaml").write_text(json.dumps(agent))
    run(Path("agent.yaml"), evals=1)
    assert all(part.wants_replies and not part.usd for part in run(evals=50)[1].values())
    campaign = evolve.Campaign(FOLDER / "b")
    campaign.tell(campaign.ask(1)[0].id, edit("BLOCK = 1  # tune: 1, 2, 3, 4, 5", "BLOCK = 3"))
    assert run(evals=50)[1]["b"].evaluations == 2


def test_a_problem_that_was_edited_or_removed_is_passed_over(model):
    model(edited=(400, 40), gone=(300, 30), commented=(100, 10))
    (FOLDER / "edited/problem.py").write_text(PROBLEM.replace("2 * x", "3 * x"))
    (FOLDER / "commented/problem.py").write_text(f"# a hint\n{PROBLEM}")
    (FOLDER / "gone/problem.py").unlink()
    assert {name: (part.evaluations, part.done) for name, part in run(evals=5)[1].items()} == {
        "edited": (0, "model/edited/problem.py has changed in more than its comments"),
        "gone": (0, "model/gone/problem.py is gone"),
        "commented": (5, None),
    }


def test_run_on_one_of_the_problems_works_in_its_folder(model):
    model(a=(400, 40))
    assert RunRequest("model/a").resolve().folder == FOLDER / "a"
    with pytest.raises(evolve.UsageError, match="`evolve run model/a` would do"):
        evolve.Campaign("model/a").status()


def test_an_interrupt_ends_it_all(model, simulation, simulated_runs):
    model(a=(400, 40), b=(300, 30))
    simulation.stop.set()
    assert (run(evals=50)[0].stopped, simulated_runs) == ("interrupted", ["a"])
