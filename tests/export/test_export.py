"""Exports run where evolve is not installed, with real compilers, torch.compile and `kernels`."""

import csv
import json
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.elsewhere import without_evolve
from support.judging import kernel, problem
from support.stored import HOSTILE, SHAPE, Stored

from evolve import Campaign, UsageError
from evolve.export.call_patterns import survey
from evolve.export.hub import upload
from evolve.export.inlining import as_literal
from evolve.export.inlining import without_evolve as inlined
from evolve.problems.loading import LoadedProblem

SHOWCASE = Path(__file__).parents[2] / "showcase"
THIS_CPU = {"vector instructions": torch.backends.cpu.get_cpu_capability()}
SCALING = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width, shift=1.0):
        super().__init__()
        self.gain, self.shift = torch.nn.Parameter(torch.randn(width)), shift

    def forward(self, x):
        return x * self.gain + self.shift

def get_inputs(rows=8): return [torch.randn(rows, 16)]
def get_init_inputs(): return [16]
def get_ranges(device): return {"rows": (1, 64)}
"""
SCALING_SEED = SCALING.partition("def get_inputs")[0].replace("Model", "ModelNew")
SCALING_WINNER = '''
import torch
from evolve.native import cpp

library = cpp(r"""
extern "C" void scale(const float* x, const float* gain, float* out, long n) {
    for (long i = 0; i < n; ++i) out[i] = x[i] * gain[i % 16] + 1;
}
""")

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.other_name, self.packed = torch.nn.Parameter(torch.rand(width)), None

    def forward(self, x):
        self.packed = self.other_name.clone() if self.packed is None else self.packed
        library.scale(x, self.packed, out := torch.empty_like(x), x.numel())
        return out
'''


@pytest.fixture(scope="module")
def scaling(tmp_path_factory):
    campaign = Stored(tmp_path_factory.mktemp("scaling") / "run", SCALING, facts=THIS_CPU)
    seed = campaign.grow(SCALING_SEED, 100)
    campaign.grow("class ModelNew: ...", None, seed, idea=HOSTILE, reason=f"hung: no answer within {HOSTILE}")
    campaign.grow(f"{SCALING_WINNER}\n# \x1b[31m\n", 50, seed, idea=HOSTILE, tags=["loops"], reply=HOSTILE)
    return campaign


@pytest.fixture(scope="module")
def files(scaling, tmp_path_factory):
    return scaling.export(tmp_path_factory.mktemp("export") / "fast.py")


def test_a_module_runs_its_kernel_only_where_that_was_judged_and_follows_the_weights(scaling, files):
    assert [file.name for file in files] == ["fast.py", "test_fast.py", "bench_fast.py"]
    text = files[0].read_text()
    assert "\x1b" not in text and "from evolve" not in text and scaling.status().best.id in text
    printed = without_evolve(
        """
        import copy, runpy, fast
        model, x = fast.ModelNew(width=16, shift=1.0), torch.randn(200, 16)
        torch.set_grad_enabled(False)

        def goes_to(target, x, model=model, call=None):
            fast.calls.clear()
            close((model if call is None else call)(x), x * model.gain + model.shift)
            assert fast.calls == {target: 1}, (fast.calls, fast.fallbacks)

        state = torch.get_rng_state()
        goes_to("seed", x[:8])  # the kernel keeps a copy of the weight
        model.freeze()
        for rows in (1, 8, 37, 64):
            goes_to("kernel", x[:rows])
        assert torch.equal(state, torch.get_rng_state()) and list(model.state_dict()) == ["gain"]
        goes_to("kernel", x[:8], call=lambda x: model(x=x))
        goes_to("seed", x[:65])
        for other in (x[:8].double(), x[:16].t(), x[:16:2], x.flatten()[1:17].view(1, 16), x[None, :8]):
            goes_to("reference", other)
        goes_to("reference", x[:8], fast.ModelNew(16, 2.0))
        goes_to("reference", x[:8], fast.ModelNew(16).double())
        with torch.autocast("cpu"):
            goes_to("reference", x[:8])

        twin = copy.deepcopy(model)
        twin.load_state_dict({"gain": torch.randn(16)})
        model.gain.mul_(3)
        for one in (model, twin):
            goes_to("kernel", x[:8], one)
        with torch.inference_mode():
            frozen = fast.ModelNew(16).freeze()
            for _ in range(2):
                frozen.load_state_dict({"gain": torch.randn(16)})
                goes_to("kernel", x[:8], frozen)
        with torch.enable_grad():
            goes_to("reference", x[:8])

        goes_to("kernel", x[:8], call=torch.compile(model, backend="eager"))
        torch.compiler.reset()
        compiled = torch.compile(lambda x: model(x + 0) * 1, fullgraph=True, backend="aot_eager")
        for target, rows in (("kernel", 8), ("kernel", 9), ("seed", 100)):
            goes_to(target, x[:rows], call=compiled)

        assert pytest.main(["-q", "-p", "no:cacheprovider", "test_fast.py"]) == 0
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path("bench_fast.py", run_name="__main__")

        fast._bundle.machine = fast._bundle.machine._replace(architecture="another")
        goes_to("seed", x[:8], fast.ModelNew(16))
        """,
        files[0].parent,
    )
    assert "2 passed" in printed and "µs in its campaign" in printed


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [("16] + 1;", "16] + 1.001f;", "outputs are wrong"), ("++i)", "++i", "BuildError")],
)
def test_its_tests_fail_once_the_kernel_is_wrong_or_no_longer_builds(files, tmp_path, old, new, complaint):
    for file in files:
        (tmp_path / file.name).write_text(file.read_text().replace(old, new))
    code = 'assert pytest.main(["-q", "-x", "-p", "no:cacheprovider", "test_fast.py"]) == 1'
    assert complaint in without_evolve(code, tmp_path)


@pytest.mark.usefixtures("surveyed_here")
def test_a_function_keeps_its_signature_and_works_in_place_under_torch_compile(tmp_path):
    function = """
import torch
from typing import Optional
SCALE = 1

def any(x: torch.Tensor, /, y, by: float = 2.0, scale=SCALE, *more, bias: Optional[int] = None, **rest):
    x.add_(y * by * scale + (bias or 0))
    return x, x.sum(-1), "for the backward pass"

class ModelNew(torch.nn.Module):
    def __init__(self, *_):
        super().__init__()

    def forward(self, x, y, by):
        results = any(x, y, by)
        return results[0], results[1]
"""
    inputs = "torch.randn(rows, 12)[:, :4], torch.randn(4), 2.0"
    top = "def get_ranges(device): return {'rows': (1, 9)}"
    source = problem("return x.add_(y * by), x.sum(-1)", inputs, "x, y, by", top=top, keywords="rows=3")
    campaign = Stored(tmp_path / "run", source, replace(SHAPE, overwrites=("input[0]",)), facts=THIS_CPU)
    winner = function.replace("y * by * scale + (bias or 0))", "y, alpha=2)\n    assert len(x) != 7")
    campaign.grow(winner, 50, campaign.grow(function, 100))
    campaign.export(tmp_path / "fast.py")
    without_evolve(
        """
        import inspect, fast
        assert str(inspect.signature(fast.any_)) == (
            "(x: torch.Tensor, /, y, by: float = 2.0, scale=1, *more, bias: 'Optional[int]' = None, **rest)"
        )

        def goes_to(target, rows, total, call=fast.any_, **keywords):
            whole, y = torch.zeros(rows, 12), torch.ones(4)
            fast.calls.clear()
            x, sums = call(whole[:, :4], y, **keywords)
            assert fast.calls == {target: 1} and x.data_ptr() == whole.data_ptr()
            assert whole.sum() == sums.sum() == total

        goes_to("kernel", 5, 40)
        goes_to("seed", 5, 60, by=3.0)
        goes_to("seed", 5, 60, bias=1)
        goes_to("seed", 10, 80)
        goes_to("seed", 7, 56)  # the kernel fails there, after it has written
        compiled = torch.compile(fast.any_, fullgraph=True, backend="aot_eager")
        goes_to("kernel", 5, 40, compiled)
        goes_to("seed", 5, 60, compiled, by=3.0)
        memory = torch.ones(12)
        fast.calls.clear()
        close(fast.any_(memory[:8].view(2, 4), memory[6:10])[0], torch.full((2, 4), 3.0))
        assert fast.calls == {"reference": 1} and "overlaps" in str(fast.fallbacks)
        fast.any_(torch.zeros(5, 4), y := torch.ones(4, requires_grad=True))[1].sum().backward()
        close(y.grad, torch.full((4,), 10.0))
        """,
        tmp_path,
    )


@pytest.mark.usefixtures("surveyed_here")
@pytest.mark.parametrize(("library", "missing"), [("random", ["numpy"]), ("numpy.random", [])])
def test_constants_are_drawn_as_the_judge_drew_them_and_numpy_is_optional(tmp_path, library, missing):
    parts = {
        "init": f"self.register_buffer('shift', torch.tensor({library}.random()))",
        "top": f"import {library}",
    }
    source = problem("return x + self.shift", "torch.randn(8)", **parts)
    campaign = Stored(tmp_path / "run", source, facts=THIS_CPU)
    campaign.grow(kernel("return self.shift + x", **parts), 50)
    campaign.export(tmp_path / "fast.py")
    judged = LoadedProblem(source, tmp_path, torch.device("cpu"))
    shift = judged.build(judged.model_class, judged.shapes[0]).shift.item()
    without_evolve(
        f"""
        import fast
        (model := fast.ModelNew()).shift.fill_({shift})
        close(model(torch.zeros(8)), torch.full((8,), {shift}))
        assert fast.calls == {{"kernel": 1}}, fast.fallbacks
        """,
        tmp_path,
        also_without=missing,
    )


@pytest.mark.usefixtures("surveyed_here")
def test_a_reference_in_cpp_serves_a_kernel_that_has_none(tmp_path):
    top = """
        from evolve.native import cpp
        library = cpp('extern "C" void twice(float* x, long n) { while (n--) x[n] *= 2; }')
    """
    forward = "y = x.clone()\nif not y.is_meta: library.twice(y, y.numel())\nreturn y"
    campaign = Stored(tmp_path / "run", problem(forward, "torch.randn(8)", top=top), facts=THIS_CPU)
    campaign.grow(kernel("return x + x"), 50)
    campaign.export(tmp_path / "fast.py")
    without_evolve(
        """
        import fast
        close(fast.ModelNew()(torch.ones(6)[::2]), torch.full((3,), 2.0))
        assert fast.calls == {"reference": 1}
        """,
        tmp_path,
    )


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ("torch.randn(b, n, n + 1)", "(b, n, n + 1), (n * (n + 1), n + 1, 1)"),
        ("torch.randn(b, 2 * n).t(), n", "(2 * n, b), (1, 2 * n)"),
        ("torch.randn(3 * n + 1, 2), torch.rand(1, device='cpu').item()", "[range(4, 302, 3)]"),
        ("torch.randn(int(torch.randint(99, (), device='cpu')) + 1)", "vary in size"),
        ("torch.randn(n + n % 7, b)", "No rule was found"),
    ],
)
def test_the_calls_within_ranges_become_formulas(tmp_path, inputs, expected):
    top = "def get_ranges(device): return {'b': (1, 8), 'n': (1, 100)}"
    source = problem("return x[0] + 1", inputs, "*x", top=top, keywords="b=2, n=10")
    found = survey(LoadedProblem(source, tmp_path, torch.device("meta"), kind="cpu"))
    assert expected in " ".join(found["patterns"] + found["notes"])


@given(st.text(st.sampled_from("'\"\\\n\r\0\x1b\u202e\u2028aµ")))
def test_any_source_comes_back_from_its_literal(text):
    assert eval(as_literal(text)) == (text if text.endswith("\n") else f"{text}\n")


@pytest.mark.parametrize(
    "line",
    ["import os, evolve.native; f = evolve.native.cpp", "from evolve.native import (\n  cpp as f,\n)",
     "'µ'; import evolve.native as n; f = n.cpp", "from evolve.native import *\nf = cpp"],
)  # fmt: skip
def test_every_way_to_import_native_is_inlined(line):
    namespace = {"_inlined": SimpleNamespace(native=SimpleNamespace(cpp="built"))}
    exec(inlined(line), namespace)
    assert namespace["f"] == "built"


@pytest.mark.usefixtures("surveyed_here")
def test_the_real_kernels_package_loads_the_hf_layout_and_it_uploads(scaling, tmp_path, monkeypatch):
    from huggingface_hub import constants

    requests = []

    class Hub(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            requests.append((self.path, body))
            files = json.loads(body)["files"] if "/preupload/" in self.path else []
            here = f"{constants.ENDPOINT}/kernels/me/fast"
            answer = {"url": here, "commitUrl": f"{here}/commit/{'0' * 40}", "commitOid": "0" * 40}
            answer["files"] = [{**one, "uploadMode": "regular", "shouldIgnore": False} for one in files]
            self.send_response(403 if b"outsider" in body else 200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_TOKEN", "made-up")
        scaling.export(tmp_path / "repo", format="hf", upload="me/fast")
        with pytest.raises(UsageError, match="grants access to kernel repositories on request"):
            upload({}, "outsider/fast", "")
        hub.shutdown()
    sent = dict(requests[:-1])
    assert (
        json.loads(sent["/api/repos/create"]).items() >= {"type": "kernel", "visibility": "private"}.items()
    )
    assert b"build/torch-cpu/__init__.py" in sent["/api/kernels/me/fast/commit/v1"]
    assert all(line.startswith("    ") for line in (tmp_path / "repo/README.md").open() if "<img" in line)
    without_evolve(
        """
        import kernels, pathlib
        fast = kernels.get_local_kernel(pathlib.Path("repo"), backend="cpu")
        model, x = fast.ModelNew(16).requires_grad_(False).freeze(), torch.randn(8, 16)
        close(model(x), x * model.gain + 1)
        assert fast.calls == {"kernel": 1}
        """,
        tmp_path,
    )


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("name", ["layernorm", "rmsnorm"])  # in Triton, and in CUDA
@pytest.mark.parametrize("format", ["file", "hf"])
def test_a_winner_of_the_showcase_runs_on_the_gpu(tmp_path, name, format):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it was judged on Hopper")
    Campaign(shutil.copytree(SHOWCASE / name, tmp_path / "run")).export(tmp_path / "out", format=format)
    load = {"file": f"importlib.import_module('out.{name}')", "hf": "kernels.get_local_kernel(Path('out'))"}
    printed = without_evolve(
        f"""
        import kernels
        from pathlib import Path
        fast = {load[format]}
        problem = fast._bundle.problem.module
        sizes = problem.get_shapes("cuda")[0]
        model = fast.ModelNew(sizes["cols"]).cuda().half()
        x = torch.randn(sizes["rows"], sizes["cols"], device="cuda", dtype=torch.half)
        torch.set_grad_enabled(False)
        for call in (model, torch.compile(model, fullgraph=True)):
            next(model.parameters()).data.mul_(-1)
            close(call(x), problem.Model.forward(model, x), atol=2e-3, rtol=2e-3)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = model(x)
        next(model.parameters()).data.mul_(-1)
        graph.replay()
        close(captured, problem.Model.forward(model, x), atol=2e-3, rtol=2e-3)
        assert fast.calls == {{"kernel": 3}}, fast.fallbacks
        assert pytest.main(["-q", "-p", "no:cacheprovider", "out"]) == 0
        """,
        tmp_path,
    )
    assert "1 passed" in printed


def test_tables_hold_every_attempt_and_hostile_text_stays_in_its_cell(scaling, tmp_path):
    [table] = scaling.export(tmp_path / "results.tsv", format="tsv")
    assert len(table.read_text().splitlines()) == 4
    seed, hung, winner = csv.DictReader(table.open(), delimiter="\t")
    assert [seed[key] for key in ("experiment", "tag", "latency_us")] == ["0", "baseline", "100.00"]
    assert (hung["correctness"], winner["correctness"], winner["speedup_vs_pytorch"]) == (
        "TIMEOUT",
        "PASS",
        "8.000",
    )
    assert winner["description"].startswith("'=1+1") and winner["description"].isprintable()
    [lines] = scaling.export(tmp_path / "data.jsonl", format="jsonl")
    rows = list(map(json.loads, lines.read_text().splitlines()))
    assert [row["verdict"]["ok"] for row in rows] == [True, False, True]
    assert [rows[2][key] for key in ("parent", "idea", "child", "reply")] == [
        SCALING_SEED,
        HOSTILE,
        scaling.show(),
        HOSTILE,
    ]


def test_bad_requests_are_refused_and_overwrite_nothing(scaling, tmp_path):
    (mine := tmp_path / "test_mine.py").write_text("mine")
    (link := scaling.folder / "link.tsv").symlink_to("campaign.db")
    rejected = scaling.log(outcome="rejected")[0].candidate
    for out, options, message in [
        (tmp_path / "mine.py", {}, "test_mine.py exists, and is not as evolve wrote it"),
        (link, {"format": "tsv"}, "a campaign's own file"),
        (scaling.folder / "campaign.db-journal", {"format": "tsv"}, "a campaign's own file"),
        (tmp_path, {"format": "tsv"}, "cannot write"),
        (tmp_path / "results.tsv", {}, "add --format"),
        (tmp_path / "torch.py", {}, "would hide the module"),
        (tmp_path, {"format": "json"}, "did you mean 'jsonl'"),
        (tmp_path, {"id": rejected}, "not a correct, timed kernel"),
        (tmp_path, {"upload": "me/fast"}, "only the format hf"),
        (tmp_path, {"format": "hf", "upload": "fast"}, "OWNER/NAME"),
    ]:
        with pytest.raises(UsageError, match=message):
            scaling.export(out, **options)
    assert list(tmp_path.iterdir()) == [mine]
