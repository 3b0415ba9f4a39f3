"""`evolve kernelbench`: loading its problems, scoring under both rules, and resuming."""

import json
import shutil
from pathlib import Path

import pytest
from support.elsewhere import without_evolve
from support.toy import PROBLEM

from evolve import UsageError
from evolve.cli import kernelbench
from evolve.core.records import Baseline
from evolve.fitness import Judge
from evolve.suites import formats, judging, runner, tasks
from evolve.suites.scores import RuleResult, Totals

SOFTMAX = PROBLEM.replace("2 * x + 1", "x.softmax(-1)").replace("randn", "rand")
ZEROS = PROBLEM.replace("2 * x + 1", "x - x")
SOURCES = {"1_Softmax": SOFTMAX, "2_Zeros": ZEROS, "10_Affine": PROBLEM}


@pytest.fixture
def checkout(tmp_path):
    (level := tmp_path / "checkout/KernelBench/level1").mkdir(parents=True)
    for name, source in SOURCES.items():
        (level / f"{name}.py").write_text(source)
    return str(tmp_path / "checkout")


def test_a_checkout_and_the_hubs_data_set_give_the_same_problems(checkout, tmp_path, monkeypatch):
    import huggingface_hub
    import pyarrow
    from pyarrow import parquet

    rows = [
        {"code": code, "level": 1, "name": name, "problem_id": int(name.partition("_")[0])}
        for name, code in SOURCES.items()
    ]
    (tmp_path / "data").mkdir()
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "data/level_1-00000-of-00001.parquet")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    assert tasks.load(tasks.DATA_SET, (), None) == tasks.load(checkout, (), None)
    assert [task.id for task in tasks.load(checkout, [1], "10, 1-2")] == [1, 2, 10]


@pytest.mark.parametrize(
    ("levels", "ids", "message"),
    [
        ([2], None, "no level 2"),
        ([1], "3", "no problem 3"),
        ([], "2-1", "a list such as"),
        ([], "", "a list such as"),
    ],
)
def test_problems_that_are_not_there_are_named(checkout, levels, ids, message):
    with pytest.raises(UsageError, match=message):
        tasks.load(checkout, levels, ids)


def test_every_problem_counts_in_the_denominator():
    correct = [
        RuleResult("correct", time_us=10, eager_us=eager, compiled_us=compiled)
        for eager, compiled in [(40, 10), (10, None)]
    ]
    totals = Totals.of(
        [*correct, RuleResult("void"), RuleResult("too large"), RuleResult("rejected", eager_us=5)]
    )
    assert (totals.correct_rate, totals.eager.geometric_mean) == (0.4, pytest.approx(2))
    assert totals.eager.fast_p == {"0": 0.4, "1": 0.2, "1.5": 0.2, "2": 0.2, "3": 0.2, "5": 0}
    assert (totals.compiled.geometric_mean, totals.compiled.fast_p["1"]) == (pytest.approx(1), 0)


def test_a_folder_of_solutions_shows_which_pass_their_rule_and_fail_ours(
    checkout, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(Judge, "time_baseline", lambda _: Baseline("", "torch.compile", 5.0))  # it is slow
    monkeypatch.chdir(tmp_path)
    unstable = SOFTMAX.replace("x.softmax(-1)", "x.exp() / x.exp().sum(-1, keepdim=True)")
    Path("theirs").mkdir()
    for id, source in [(1, unstable), (2, ZEROS)]:
        Path(f"theirs/level_1_problem_{id}_sample_0_kernel.py").write_text(
            source.replace("Model(", "ModelNew(")
        )
    kernelbench.kernelbench(checkout, device="cpu", solutions=Path("theirs"))
    text = capsys.readouterr().out
    assert "Of 3 chosen: 1 rejected, 1 void, 1 unsolved" in text
    assert "1/1_Softmax: stability: " in text and "1/2_Zeros: void: " in text
    results = json.loads(Path("runs/kernelbench-theirs/level_1/eval_results.json").read_text())
    assert {id: (result["correctness"], result["runtime"] > 0) for id, [result] in results.items()} == {
        "1": (True, True),
        "2": (True, True),
        "10": (False, False),
    }

    monkeypatch.setattr(judging, "under_both_rules", lambda *_: pytest.fail("it was scored before"))
    kernelbench.kernelbench(checkout, device="cpu", solutions=Path("theirs"), as_json=True)
    board = json.loads(capsys.readouterr().out)
    assert (board["evolve"]["correct_rate"], board["kernelbench"]["correct_rate"]) == (0, 2 / 3)
    assert board["only_kernelbench"] == ["1/1_Softmax", "1/2_Zeros"]


def test_each_problem_gets_its_own_budget_and_a_rerun_resumes(
    checkout, simulation, simulated_runs, monkeypatch
):
    monkeypatch.setattr(
        judging, "under_both_rules", lambda *_: [RuleResult("correct", time_us=1, eager_us=2)] * 2
    )
    simulation.world.reply = lambda prompt, model: f"```python\n{simulation.world.seed_kernel}```"

    def run(ids):
        options = runner.SuiteOptions(Path("out"), None, None, {"evals": 3}, None, 0)
        return runner.run(tasks.load(checkout, [1], ids), options)

    run("1")
    assert run("1,10").evolve.eager.fast_p["1.5"] == 1
    assert (simulated_runs, len(simulation.judged)) == (["1_Softmax", "10_Affine"], 6)
    assert sorted(path.name for path in Path("out/level_1").glob("*.*")) == [
        "eval_results.json",
        "level_1_problem_10_sample_0_kernel.py",
        "level_1_problem_1_sample_0_kernel.py",
    ]
    shutil.copytree("out/level_1", "theirs")
    with pytest.raises(UsageError, match="has the scores of other solutions"):
        runner.run(
            tasks.load(checkout, [1], "1"),
            runner.SuiteOptions(Path("out"), None, None, {}, Path("theirs"), 0),
        )


def test_limits_stay_with_the_folder_and_a_users_files_are_kept(
    checkout, simulation, simulated_runs, monkeypatch
):
    monkeypatch.setattr(
        judging, "under_both_rules", lambda *_: [RuleResult("correct", time_us=1, eager_us=2)] * 2
    )
    simulation.world.reply = lambda prompt, model: f"```python\n{simulation.world.seed_kernel}```"

    def run(ids, **limits):
        runner.run(
            tasks.load(checkout, [1], ids), runner.SuiteOptions(Path("out"), None, None, limits, None, 0)
        )

    run("1", replies=2)
    (solution := Path("out/level_1/level_1_problem_1_sample_0_kernel.py")).write_text("mine")
    run("1,10")
    assert (len(simulation.calls), solution.read_text()) == (4, "mine")
    Path("out/level_1/eval_results.json").write_text("{}")
    with pytest.raises(UsageError, match="another program's results"):
        run("1")


def test_a_solution_needs_no_evolve_and_draws_the_references_weights(tmp_path):
    constructor = """def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(1))
"""
    problem = PROBLEM.replace("2 * x + 1", "x * self.gain").replace(
        "def forward", f"{constructor}    def forward"
    )
    kernel = """
import torch
from evolve import native

library = native.cpp('extern "C" void scale(float* x, float* by, long n) { while (n--) x[n] *= *by; }')

class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.by = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        library.scale(out := x.clone(), self.by, x.numel())
        return out
"""
    (tmp_path / "problem.txt").write_text(problem)
    (tmp_path / "solution.txt").write_text(
        formats.solution(tasks.Task(1, 1, "1_Scale", problem), "abc", kernel)
    )
    script = """
        scope, models = {}, []
        for file, name in (("problem.txt", "Model"), ("solution.txt", "ModelNew")):
            exec(open(file).read(), scope)
            torch.manual_seed(42)
            models.append(scope[name]())
        [x] = scope["get_inputs"]()
        close(*(model(x) for model in models))
    """
    without_evolve(script, tmp_path)
    assert "run_and_check.py check_kernel=False" in (tmp_path / "solution.txt").read_text()[:300]
