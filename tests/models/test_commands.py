"""The whole path, through the real command line, judge and compiler."""

import json
import os
import runpy
import shutil
import subprocess
import sys

import pytest
import torch
from support.command import COMMAND, evolve, evolve_json
from support.models import CPU

import evolve as package
from evolve.models import optimize, session, subjects, workloads
from evolve.models.manifest import Manifest
from evolve.models.reports import Verification
from evolve.problems.library import SHIPPED
from evolve.utils import documents

# Its norm is so slow that any kernel wins, however noisy the machine.
MODEL = """\
import os
import torch
from torch import nn

print("the model's own output")

class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.rand(128) + 0.5), nn.Parameter(torch.randn(128))

    def forward(self, x):
        centred = (x.unsqueeze(-1) - x.unsqueeze(-2)).mean(-1)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 0.01).sqrt() * self.scale + self.shift

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Norm(), Norm()

    def forward(self, x):
        if os.environ.get("CRASH") and "forward" in vars(self.first):
            os.abort()
        return self.second(self.first(x).tanh())
"""
OPTIONS = ["net.py:Net", "--input", "64x128", "--device", "cpu"]


@pytest.fixture(scope="module")
def optimized(tmp_path_factory):
    """It is moved after the run, with the model's file."""
    before, after = tmp_path_factory.mktemp("before"), tmp_path_factory.mktemp("after") / "moved"
    (before / "net.py").write_text(MODEL)
    result = evolve_json(
        "optimize", *OPTIONS, "-o", "out", "--top", 1, "--evals", 1, "--no-compile", cwd=before
    )
    return shutil.move(before, after), result


def test_optimize_goes_from_a_model_to_a_verified_faster_one(optimized):
    _, result = optimized
    [part], [kernel] = result["problems"], result["verification"]["kernels"]
    assert (part["problem"], part["evaluations"], part["share"] > 0.5) == ("layernorm", 1, True)
    assert (kernel["left_out"], kernel["reached"]) == (None, 1)
    assert result["verification"]["races"][0]["speedup"] > 1
    assert 0 < result["verification"]["drift"]["from_eager"] < 1e-5


def test_apply_puts_the_verified_kernels_into_the_users_own_model(optimized):
    folder, _ = optimized
    model, x = runpy.run_path(folder / "net.py")["Net"](), torch.randn(64, 128)
    with torch.no_grad():
        expected = model(x)
        with package.apply(model, folder / "out") as applied:
            torch.testing.assert_close(model(x), expected)
            with pytest.raises(package.UsageError, match="already has evolved kernels"):
                package.apply(model, folder / "out")
        assert torch.equal(model(x), expected)
    assert applied.calls == {"layernorm": 2}
    with pytest.raises(package.UsageError, match="the model has no first"):
        package.apply(torch.nn.Sequential(model), folder / "out")


def test_a_kernel_that_crashes_the_process_is_named_and_never_applied(optimized, tmp_path, monkeypatch):
    folder = shutil.copytree(optimized[0], tmp_path / "copy")
    monkeypatch.setenv("CRASH", "1")
    text = evolve("verify", folder / "out", "--no-compile").stdout
    assert "left out: it crashes the model: the process of net-Net ended with SIGABRT" in text
    assert package.apply(runpy.run_path(folder / "net.py")["Net"](), folder / "out").calls == {}


def test_a_folder_is_never_taken_over_by_another_model(optimized):
    folder, _ = optimized
    for arguments, message in [
        (["extract", *OPTIONS, "-o", "out"], "already holds a model's problems"),
        (["optimize", *OPTIONS, "-o", "out", "--dtype", "bf16"], "another model, or other options"),
        (["optimize", "out", "--top", 3], "holds the model's options already"),
        (["verify", "out", "--device", "cuda"], "extracted on cpu"),
        (["verify", "out/layernorm"], "only one problem"),
        (["optimize", "out/layernorm"], "only one problem"),
        (["status", "out"], "each of its problems has its own, such as out/layernorm"),
    ]:
        assert message in evolve(*arguments, cwd=folder, status=2).stderr


def test_a_folder_that_has_left_its_model_behind_can_be_told_where_it_is(optimized, tmp_path, monkeypatch):
    monkeypatch.chdir(optimized[0])
    folder = shutil.copytree("out", tmp_path / "far/out")
    with pytest.raises(package.UsageError, match="the model is no longer at"):
        session.verify(folder, None, compile=False)
    optimize.prepare(
        subjects.read("net.py:Net", ["64x128"], None, None, False),
        folder,
        optimize.OptimizeOptions(None, None, {}),
        None,
    )
    assert (folder / Manifest.read(folder).subject.location).samefile("net.py")


def test_the_models_process_ends_with_ours(tmp_path):
    (package_folder := tmp_path / "project/nets").mkdir(parents=True)
    (package_folder / "__init__.py").write_text("import argparse\nargparse.ArgumentParser().parse_args()")
    (package_folder / "timing.py").write_text("FOREVER = 600")
    (package_folder / "slow.py").write_text(
        "import time\nfrom .timing import FOREVER\nprint('loaded', flush=True)\ntime.sleep(FOREVER)"
    )
    (scratch := tmp_path / "scratch").mkdir()
    command = [*COMMAND, "profile", f"{package_folder}/slow.py:Net", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env={**os.environ, "TMPDIR": scratch}) as process:
        assert b"loaded\n" in iter(process.stderr.readline, b"")
        process.kill()
        process.communicate(timeout=60)  # the model's process holds the pipe for as long as it lives
    assert not list(scratch.glob("evolve-model-*"))


def test_a_newer_or_damaged_file_is_refused(tmp_path):
    for text, message in [(json.dumps({"version": 2}), "newer evolve"), ("{", "damaged")]:
        (tmp_path / "verified.json").write_text(text)
        with pytest.raises(package.UsageError, match=message):
            documents.read(tmp_path / "verified.json", Verification)


def test_profile_takes_a_problem_file():
    found = evolve_json("profile", SHIPPED / "models/template.py", "--device", "cpu")
    assert {cost["name"] for cost in found["ops"]} == {"linear", "layer_norm", "softmax"}
    assert sum(cost["share"] for cost in found["ops"]) == pytest.approx(1)


def test_a_failing_model_is_reported_with_its_line(tmp_path):
    (tmp_path / "bad.py").write_text("def serve():\n    return {}['model']\n")
    with pytest.raises(package.UsageError, match=r"bad-serve fails: line 2 .* KeyError"):
        session.profile(subjects.read(f"{tmp_path}/bad.py:serve", (), None, None, False), "cpu", None)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("lama", {}, "did you mean 'llama'"),
        ("missing.py:Net", {}, "missing.py does not exist"),
        ("llama", {"inputs": ["8*512"]}, "a shape such as 8x512"),
        ("llama", {"dtype": "float61"}, "did you mean 'float16'"),
        ("llama", {"generate": 4}, "for Hugging Face models"),
        ("llama:Llama7b", {}, "did you mean 'Llama7B'"),
        ("llama:Llama7B", {}, "needs the shape of each input"),
        ("llama:get_init_inputs", {}, "must return a model"),
    ],
)
def test_a_model_that_cannot_be_loaded_gets_a_clear_message(tmp_path, monkeypatch, model, options, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    options = {"inputs": (), "dtype": None, "generate": None, "random_weights": False} | options
    with pytest.raises(package.UsageError, match=message):
        workloads.load(subjects.read(model, **options), CPU, tmp_path)


@pytest.mark.parametrize(
    ("name", "kind", "millions"),
    [("gpt2", "Model", 124), ("bert", "Model", 109), ("llama", "Model", 134), ("llama", "Llama7B", 6738)],
)
def test_the_examples_run_and_have_their_sizes(name, kind, millions):
    example = runpy.run_path(subjects.examples()[name])
    with torch.device("meta"):
        model = example[kind]()
        assert model(*example["get_inputs"]()).shape[:2] == (8, 512)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6) == millions
