"""Verification keeps a kernel only if the model stays right and gets faster with it."""

import itertools
import runpy
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from support.models import BENCH, CPU, Calling, Tiny, extracted, stand_in, workload
from support.stored import Stored
from torch import nn

from evolve import UsageError
from evolve.core.source import fingerprint
from evolve.fitness.judge import hardware
from evolve.models import hub, winners
from evolve.models.manifest import Bottleneck, Subject
from evolve.models.reports import ModelTiming
from evolve.models.session import CrashMarker
from evolve.models.verifying import require_checkable, timing, verifier, verify
from evolve.models.winners import Winner
from evolve.models.workloads import Workload
from evolve.problems.library import SHIPPED

RETURN = "        return t"


@pytest.fixture
def verified(tmp_path, monkeypatch):
    def run(work, found, compile=False):
        monkeypatch.setattr(winners, "read_all", lambda *_: found)
        with torch.no_grad():
            result = verify(work, tmp_path, compile=compile, crash_marker=CrashMarker(tmp_path, {}))
        return result, {trial.problem: trial for trial in result.kernels}

    return run


@pytest.fixture
def gains(monkeypatch):
    """Speed-ups to report, in order, in place of a clock. After them, every kernel is faster."""
    results = []

    def time_models(mode, plain, evolved):
        speedup, low = results.pop(0) if results else (1.5, 1.4)
        return (
            ModelTiming(mode, speedup, 1.0, speedup, (low, 2 * speedup - low))
            if evolved
            else ModelTiming(mode, 1.0)
        )

    monkeypatch.setattr(verifier, "time_models", time_models)
    return results


def stand_ins(folder, work, **edits):
    problems = sorted(extracted(work, folder).problems, key=lambda problem: problem.name)
    return [stand_in(folder, problem, *edits.get(problem.name, [])) for problem in problems]


def test_kernels_that_break_the_model_are_named_and_left_out(tmp_path, verified, gains):
    work = workload(Tiny(), (4, 32))
    edits = {"rmsnorm": [("0.001", "0.002")], "softmax": [(RETURN, "        return 1 / 0, t")]}
    result, trials = verified(work, stand_ins(tmp_path, work, **edits))
    assert trials["rmsnorm"].left_out.startswith("it breaks the model: output: ")
    assert "ZeroDivisionError" in trials["softmax"].left_out
    assert (trials["swap_halves"].left_out, trials["swap_halves"].reached) == (None, 1)
    assert result.drift.from_eager == 0
    assert result.predicted == trials["swap_halves"].predicted > 1


def test_a_kernel_stays_only_where_it_is_faster(tmp_path, verified, gains, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    work = workload(Tiny(), (4, 32))
    gains += [(0.9, 0.85), (1.01, 0.99), (1.2, 1.1), (1.2, 1.1), (1.01, 0.99), (1.1, 1.05)]
    result, trials = verified(work, stand_ins(tmp_path, work), compile=True)
    assert {name: (trial.left_out, trial.left_out_of_compile) for name, trial in trials.items()} == {
        "rmsnorm": ("it slows the model: 0.90× (0.85 to 0.95)", "not tried"),
        "softmax": (None, "any gain is within the noise: 1.01× (0.99 to 1.03)"),
        "swap_halves": (None, None),
    }
    assert [timing.mode for timing in result.races] == ["eager", "torch.compile"]


def test_a_kernel_is_traced_unless_that_splits_the_graph(tmp_path, verified, gains, monkeypatch):
    opaque_calls = []

    def backend(graph, _):
        opaque_calls.append(sum("evolve.run" in str(node.target) for node in graph.graph.nodes))
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    work = workload(Tiny(), (4, 32))
    found = stand_ins(tmp_path, work, softmax=[(RETURN, f"        print(end='')\n{RETURN}")])
    _, trials = verified(work, found, compile=True)
    assert {name: (trial.left_out_of_compile, trial.traced_by) for name, trial in trials.items()} == {
        "rmsnorm": (None, torch.__version__),
        "softmax": (None, None),
        "swap_halves": (None, torch.__version__),
    }
    assert opaque_calls == [0, 0, 3, 3]


def test_a_runner_up_takes_the_place_of_a_winner_whose_launch_eats_its_gain(tmp_path, verified, gains):
    work = workload(Tiny(), (4, 32))
    found = [
        replace(best, runners_up=tuple(replace(best, id=f"{best.id}_{place}") for place in (2, 3)))
        for best in stand_ins(tmp_path, work)
    ]
    gains += [
        (0.9, 0.85),
        (0.95, 0.92),
        (1.3, 1.25),
        (0.9, 0.85),
        (0.8, 0.75),
        (0.7, 0.65),
        (1.2, 1.1),
        (1.6, 1.5),
    ]
    result, trials = verified(work, found)
    assert [(trial.candidate, trial.measured, bool(trial.left_out)) for trial in trials.values()] == [
        (f"{found[0].id}_3", 1.3, False),
        (found[1].id, 0.9, True),
        (found[2].id, 1.2, False),
    ]
    assert result.races[0].speedup == 1.6


def test_the_runners_up_are_the_fastest_elite_of_each_other_structure(tmp_path):
    run, knob = Stored(tmp_path / "p"), "\nN = {}  # tune: 1, 2"
    seed = run.grow("a = 1", 300)
    untuned = run.grow("b = 1" + knob.format(1), 250, seed)
    tuned = run.grow("b = 1" + knob.format(2), 200, untuned, island="b")
    run.grow("c = 1", 150, seed, confirmed=False)
    best = run.grow("d = 1", 100, tuned)
    problem = Bottleneck("p", None, "", fingerprint("class Model: ..."), (), (), 400, 5, 1, ())
    winner = winners.read(tmp_path, problem)
    assert [(kernel.id, kernel.saved_us) for kernel in (winner, *winner.runners_up)] == [
        (best, 300),
        (tuned, 200),
        (seed, pytest.approx(100)),
    ]


def test_interleaved_timing_gives_the_ratio_of_the_times(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    plain, evolved = (
        timing.TimedModel(lambda by=by: now.append(now.pop() + by), CPU) for by in (0.003, 0.002)
    )
    result = timing.time_models("eager", plain, evolved)
    assert [result.plain_us, result.evolved_us, result.speedup, *result.interval] == pytest.approx(
        [3e3, 2e3, 1.5, 1.5, 1.5]
    )


def test_a_model_with_no_wider_form_is_still_held_to_its_rounding(tmp_path, verified, gains):
    model = nn.Sequential(Calling(lambda x: x.float().exp()), nn.Linear(32, 8))
    work = workload(model, (4, 32))
    _, trials = verified(work, stand_ins(tmp_path, work, calling=[(RETURN, "        return 1.001 * t")]))
    assert "breaks" in trials["calling"].left_out
    assert trials["matmul"].left_out is None


@dataclass
class Answer:
    scores: torch.Tensor
    best: torch.Tensor


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.pick, self.head = Calling(lambda x: x.argmax(-1)), nn.Tanh()

    def forward(self, x):
        return Answer(x.exp(), self.pick(x))


def test_integers_dataclasses_and_what_a_driver_does_afterwards_are_checked(tmp_path, verified, gains):
    work = Workload(Ranker(), CPU, driver=lambda model: model.head(model(torch.randn(4, 32)).scores))
    edits = {
        "calling": [("argmax", "argmin")],
        "tanh": [("torch.tanh", "torch.sin")],
        "exp": [(".exp(", ".expm1(")],
    }
    _, trials = verified(work, stand_ins(tmp_path, work, **edits))
    assert "output['best']: 4 of 4 integers differ" in trials["calling"].left_out
    assert "output['scores']: " in trials["exp"].left_out
    assert "the driver's result: " in trials["tanh"].left_out


def test_a_driver_that_goes_around_forward_is_not_said_to_be_compiled(tmp_path, verified, gains):
    work = Workload(Ranker(), CPU, driver=lambda model: model.head(torch.randn(4, 32)))
    result, _ = verified(work, stand_ins(tmp_path, work), compile=True)
    assert result.races[1].skipped == "the driver never calls the model's own forward"


def test_a_model_that_no_check_could_hold_to_an_answer_is_refused():
    calls = itertools.count(1)
    with pytest.raises(UsageError, match="answers the same inputs differently"):
        require_checkable(workload(Calling(lambda x: x * next(calls)), (4, 32)))
    with pytest.raises(UsageError, match="returns a tensor"):
        require_checkable(workload(Calling(lambda x: None), (4, 32)))


def test_generate_is_followed_through_prefill_and_decode(tmp_path, verified, gains):
    from transformers import LlamaConfig

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=99, num_hidden_layers=2, **sizes)
    config.save_pretrained(tmp_path / "config")
    subject = Subject("folder", str(tmp_path / "config"), None, ("2x5",), "bfloat16", 4, random_weights=True)
    model, driver, tokens = hub.load(subject, CPU)
    work = Workload(model, CPU, driver=driver, tokens=tokens)
    problems = {problem.name: problem for problem in extracted(work, tmp_path, top=50).problems}
    cases = {case.inputs[0].shape: case.calls for case in problems["rmsnorm"].cases}
    assert cases == {(2, 5, 32): 5, (2, 1, 32): 15}
    found = [stand_in(tmp_path, problems[name]) for name in ("rmsnorm", "apply_rotary_pos_emb")]
    result, trials = verified(work, [*found, stand_in(tmp_path, problems["fused_mlp"], ("F.silu", "F.relu"))])
    assert [(trial.reached, bool(trial.left_out)) for trial in trials.values()] == [
        (1, False),
        (1, False),
        (1, True),
    ]
    assert result.tokens == 8


@pytest.mark.gpu
@pytest.mark.alone
def test_triton_seeds_run_in_a_model_eagerly_compiled_and_in_a_cuda_graph(tmp_path, verified, monkeypatch):
    monkeypatch.setattr(verifier, "_require_gain", lambda *_, **__: None)
    device = torch.device("cuda", 0)
    model = (
        runpy.run_path(str(SHIPPED / "models/llama.py"))["Model"](layers=1, vocabulary=512).to(device).half()
    )
    work = replace(workload(model, torch.randint(512, (8, 512), device=device)), device=device)
    problems = {problem.name: problem for problem in extracted(work, tmp_path).problems}
    bench = replace(BENCH, device="cuda", facts=hardware.facts(device))
    found = [
        Winner(problems[name], name, (tmp_path / name / "seed_triton.py").read_text(), bench, 1.0)
        for name in ("rmsnorm", "rotary_embedding", "flash_attention")
    ]
    result, trials = verified(work, found, compile=True)
    assert {(trial.reached, trial.left_out, trial.left_out_of_compile) for trial in trials.values()} == {
        (1, None, None)
    }
    assert trials["rotary_embedding"].traced_by == torch.__version__
    assert [timing.mode for timing in result.races if timing.speedup] == [
        "eager",
        "torch.compile",
        "CUDA graphs",
    ]
