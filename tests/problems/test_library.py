import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from support.command import evolve_json
from support.judging import accepted

from evolve import UsageError
from evolve.campaign.setup.launch import run_campaign
from evolve.campaign.setup.request import RunRequest
from evolve.config import FitnessSettings
from evolve.fitness import Judge
from evolve.problems import library

# Odd sizes, and small, for the interpreter is slow.
SMALL = {
    "conv2d": {"batch": 1},
    "conv2d_relu_maxpool": {"batch": 1},
    "cross_entropy": {"rows": 3, "classes": 301},
    "flash_attention": {"batch": 1, "heads": 2, "length": 77, "dim": 32},
    "fp8_matmul": {"rows": 5, "k": 256, "n": 128},
    "fused_mlp": {"rows": 5, "width": 37, "hidden": 67},
    "int4_matmul": {"rows": 19, "k": 256, "n": 37},
    "layernorm": {"rows": 3, "cols": 301},
    "layernorm_fp32": {"batch": 2, "features": 3, "side": 61},
    "matmul": {"m": 67, "k": 37, "n": 5},
    "matmul_fp32": {"size": 67},
    "moe_experts": {"tokens": 41, "experts": 3, "top": 2, "width": 37, "hidden": 67},
    "paged_attention": {"batch": 11, "table": 5, "pages": 13, "heads": 6, "kv_heads": 2, "dim": 32},
    "reduce": {"rows": 3, "cols": 301},
    "rmsnorm": {"rows": 3, "cols": 301},
    "rotary_embedding": {"batch": 2, "heads": 3, "length": 7, "dim": 20},
    "softmax": {"rows": 3, "cols": 301},
    "softmax_fp32": {"rows": 3, "cols": 2051},
}
INTERPRETING = f"""
import runpy, torch
from pathlib import Path
from evolve.problems import library
from evolve.problems.loading import LoadedProblem
from evolve.problems.shapes import ShapeSpec

for name, path in library.problems().items():
    problem = LoadedProblem(path.read_text(), Path(), torch.device("cpu"))
    shape = ShapeSpec(0, {SMALL}[name] | {{"dtype": torch.float32}}, 1)
    reference = problem.build(problem.model_class, shape).requires_grad_(False)
    for weight in reference.parameters():
        weight.add_(torch.randn_like(weight) / 10)
    seed = problem.build(runpy.run_path(path.with_name("seed_triton.py"))["ModelNew"], shape)
    if name.startswith("conv"):  # its image has one size, and small tiles would take a minute
        seed.forward.__globals__.update(BLOCK_M=2048, BLOCK_N=64)
    seed.load_state_dict(reference.state_dict())
    inputs = problem.inputs(shape, seed=0)
    expected = reference(*inputs)
    rtol = max(1e-4, torch.finfo(expected.dtype).eps)  # fp8_matmul returns bf16
    print(name, torch.allclose(seed(*inputs), expected, rtol=rtol, atol=1e-4))
"""


def test_the_library_is_listed_with_its_seeds():
    listed = evolve_json("list")
    assert [problem["name"] for problem in listed] == list(SMALL)
    assert all(problem["description"] and "triton" in problem["seeds"] for problem in listed)
    assert sum("cuda" in problem["seeds"] for problem in listed) == 14


def test_every_triton_seed_agrees_with_its_reference_in_the_interpreter(tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-c", INTERPRETING], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == [f"{name} True" for name in SMALL], done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL)
def test_the_judge_passes_every_gpu_seed(name):
    path = library.locate(name)
    with Judge(library.read_problem(path), FitnessSettings(workers=1), "cuda") as judge:
        for seed in library.seeds_beside(path):
            if seed.name != "seed_cpp.py":
                accepted(judge.evaluate(seed.read_text()))


def start(simulation, problem, *seeds):
    simulation.world.true_us = lambda source: 100
    spec = RunRequest(problem, simulation.campaign.folder, {}, seeds, limits={"evals": 1}).resolve()
    return simulation.play(run_campaign(spec, simulation.stop, simulation.open)).history


def test_a_machine_that_cannot_build_cuda_starts_from_the_triton_seed(simulation, caplog):
    def require(backend):
        if backend == "cuda":
            raise UsageError("no CUDA compiler")

    simulation.require = require
    assert {seed.backend for seed in start(simulation, "softmax").seeds} == {"triton"}
    assert "the seed seed_cuda.py cannot be built: no CUDA compiler" in caplog.text


@pytest.mark.parametrize(
    ("name", "device", "architecture", "winners"),
    [
        ("softmax", "cpu", None, ["softmax_cpu"]),
        ("flash_attention", "cuda", "sm_90", ["flash_attention", "flash_attention_triton"]),
        ("flash_attention", "cuda", "sm_80", ["flash_attention_triton"]),
        ("cross_entropy", "cuda", "sm_90", []),
    ],
)
def test_a_library_problem_starts_from_the_stored_winners_that_suit_the_machine(
    simulation, caplog, name, device, architecture, winners
):
    simulation.bench = replace(simulation.bench, device=device, facts={"architecture": architecture or ""})
    history = start(simulation, name)
    stored = [simulation.campaign.show(seed.id) for seed in history.seeds if seed.plan.added]
    assert stored == [(library.SHIPPED / "showcase" / folder / "best.py").read_text() for folder in winners]
    assert all(f"the library's winner of showcase/{folder}" in caplog.text for folder in winners)
    assert not history.seed().plan.added  # gains are still over the plain seed


def test_a_named_seed_and_a_problem_of_ones_own_get_no_stored_winner(simulation):
    seed = library.locate("softmax").with_name("seed_triton.py")
    assert len(start(simulation, "softmax", seed).seeds) == 1
    shutil.rmtree(simulation.campaign.folder)
    own = shutil.copytree(seed.parent, "mine/softmax")
    assert not any(seed.plan.added for seed in start(simulation, own).seeds)


def test_the_wheel_ships_every_stored_winner_of_a_library_problem():
    project = tomllib.loads((library.SHIPPED / "pyproject.toml").read_text())
    shipped = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    files = (
        path for name in library.problems() for path in library.SHIPPED.glob(f"showcase/{name}*/best.py")
    )
    winners = {str(path.relative_to(library.SHIPPED)) for path in files}
    assert winners == {path for path in shipped if path.startswith("showcase")}


def test_a_library_problem_is_known_by_any_path_to_it(monkeypatch):
    monkeypatch.chdir(library.SHIPPED)
    assert library.contains(Path("kernels/softmax/seed_cuda.py"))
