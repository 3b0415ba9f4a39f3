"""Definitions and workloads in the format of FlashInfer-Bench and SOL-ExecBench become problems."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support.judging import kernel
from support.stored import HOSTILE, SHAPE, Stored
from typer.testing import CliRunner

from evolve import UsageError
from evolve.cli.commands import app
from evolve.core.records import Range
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.recorded_calls import require_recorded_inputs
from evolve.intake import project
from evolve.problems.loading import LoadedProblem
from evolve.problems.samples import decode_samples
from evolve.runtime.checking import import_file

pytestmark = pytest.mark.quick

VARIABLE = {"type": "var"}
SCALE = {
    "name": "scale_h16",
    "op_type": "scale",
    "description": f"Decoding: {HOSTILE}",
    "axes": {"rows": VARIABLE, "width": {"type": "const", "value": 16}},
    "inputs": {
        "x": {"shape": ["rows", "width"], "dtype": "float32", "description": HOSTILE},
        "weight": {"shape": ["width"], "dtype": "float32"},
        "shift": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "float32"}},
    "reference": "def run(x, weight, shift):\n    return x * weight + shift\n",
}
SEGMENTS = {
    "name": "segment_sums",
    "axes": {"total": VARIABLE, "bounds": VARIABLE, "segments": VARIABLE},
    "constraints": ["bounds == segments + 1", "total == offsets[-1].item()"],
    "inputs": {
        "x": {"shape": ["total", "4"], "dtype": "float32"},
        "offsets": {"shape": ["bounds"], "dtype": "int32"},
    },
    "outputs": {"y": {"shape": ["segments", "4"], "dtype": "float32"}},
    "reference": """import torch

def run(x, offsets):
    assert len(x) == offsets[-1].item()
    return torch.stack([part.sum(0) for part in x.split(offsets.diff().tolist())])
""",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set/workloads").mkdir(parents=True)


def workload(rows, shift=0.5, **more):
    inputs = {"x": {"type": "random"}, "shift": {"type": "scalar", "value": shift}}
    return {"uuid": f"w{rows}", "axes": {"rows": rows}, "inputs": inputs} | more


def segments(*offsets, name=None):
    name = name or f"{len(offsets)}-{offsets[-1]}.safetensors"
    save_file({"offsets": torch.tensor(offsets, dtype=torch.int32)}, f"set/{name}")
    axes = {"total": offsets[-1], "bounds": len(offsets), "segments": len(offsets) - 1}
    stored = {"type": "safetensors", "path": f"./{name}", "tensor_key": "offsets"}
    return {"uuid": name, "axes": axes, "inputs": {"offsets": stored}}


def save(definition, workloads, start="", end="\n"):
    files = Path("set/op.json"), Path("set/workloads/op.jsonl")
    files[0].write_bytes((start + json.dumps(definition, indent=2).replace("\n", end)).encode())
    files[1].write_bytes((start + "".join(json.dumps(line) + end for line in workloads)).encode())
    return files


def init(definition, workloads):
    return project.init_from_definition(Path("out"), *save(definition, workloads))


def loaded():
    samples = decode_samples(path.read_bytes()) if (path := Path("out/samples.pt")).exists() else None
    return LoadedProblem(Path("out/problem.py").read_text(), Path(), torch.device("cpu"), samples=samples)


def test_axes_become_ranges_and_workloads_become_weighted_shapes():
    written = init(SCALE, [workload(rows) for rows in (*range(1, 21), 500, 4000)])
    problem = loaded()
    assert written.ranges == {"rows": Range(1, 4000, 1)} and problem.ranges.sizes == {"rows": range(1, 4001)}
    weights = {shape.arguments["rows"]: shape.weight for shape in problem.shapes}
    assert len(weights) == 8 and sum(weights.values()) == 22 and weights[4000] == weights[500] == 1
    x, weight, shift = problem.inputs(problem.shapes[-1], 0)
    assert (x.shape, weight.shape, shift) == ((4000, 16), (16,), 0.5)
    assert torch.equal(problem.model_class()(x, weight, shift), x * weight + 0.5)
    import_file(Path("out/problem.py"))  # its description is neither code nor an encoding


def test_a_workload_that_no_range_covers_is_still_checked():
    init(SCALE, [*(workload(2**power) for power in range(9)), workload(2, 0.25), workload(4, True)])
    assert {shape.arguments["shift"] for shape in loaded().shapes} == {0.5, 0.25, True}


def test_traces_count_each_workload_of_their_definition_once():
    def trace(rows, solution=None, definition="scale_h16"):
        evaluation = solution and {"correctness": {"max_relative_error": float("inf")}}
        return {
            "definition": definition,
            "workload": workload(rows),
            "solution": solution,
            "evaluation": evaluation,
        }

    written = init(SCALE, [trace(3), trace(3, "a"), trace(3, "b"), trace(9), trace(99, definition="other")])
    assert [(shape["rows"], shape["weight"]) for shape in written.shapes] == [(3, 1), (9, 1)]


def test_files_with_a_byte_order_mark_and_windows_line_ends_give_the_same_problem():
    init(SCALE, workloads := [workload(1), workload(8)])
    project.init_from_definition(Path("windows"), *save(SCALE, workloads, "\ufeff", "\r\n"))
    assert Path("windows/problem.py").read_bytes() == Path("out/problem.py").read_bytes()


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [("rows > 1", Range(8, 64, 1)), ("rows % 8 == 0", Range(8, 64, 8)), ("x.shape[0] <= rows", None)],
)
def test_a_range_keeps_the_constraints(constraint, expected):
    written = init(SCALE | {"constraints": [constraint]}, [workload(8), workload(24), workload(64)])
    assert written.ranges.get("rows") == expected


def test_custom_inputs_get_every_axis_and_scalar_though_their_names_are_taken():
    maker = """
import torch

def get_inputs(known, device):
    return {"x": torch.full([known["weight"], known["width"]], known["shift"] + known["half"], device=device)}
"""
    axes = {
        "width": {"type": "expr", "expression": "2 * half"},
        "half": {"type": "expr", "expression": "weight // 4"},
        "weight": VARIABLE,
    }
    definition = SCALE | {
        "axes": axes,
        "inputs": SCALE["inputs"] | {"x": {"shape": ["weight", "width"], "dtype": "float32"}},
        "outputs": {},
        "reference": maker + SCALE["reference"],
        "custom_inputs_entrypoint": "get_inputs",
    }
    inputs = {"x": {"type": "custom"}, "shift": {"type": "scalar", "value": 0.5}}
    init(definition, [{"uuid": "one", "axes": {"weight": 12}, "inputs": inputs}])
    problem = loaded()
    assert torch.equal(problem.inputs(problem.shapes[0], 0)[0], torch.full([12, 6], 3.5))


def test_stored_indices_are_the_only_ones_that_kernels_get_at_every_workload():
    given = [(0, *range(2, 3 + count), 20 + count) for count in range(10)]
    written = init(SEGMENTS, [segments(*offsets) for offsets in given])
    problem = loaded()
    require_recorded_inputs(problem)
    assert not written.ranges and sum(bool(shape.weight) for shape in problem.shapes) == 8
    assert sorted(tuple(problem.inputs(shape, 1)[1].tolist()) for shape in problem.shapes) == sorted(given)
    with torch.no_grad():
        reference = Reference(problem, problem.shapes[0], "strict", spare_bytes=0)
        first, second = (reference.fresh_case(number).inputs for number in range(2))
    assert torch.equal(first[1], second[1]) and not torch.equal(first[0], second[0])


def test_stored_floats_are_kept_whole_beside_drawn_ones_and_leave_the_ranges():
    save_file({"x": (x := torch.randn(9000, 16))}, "set/x.safetensors")
    stored = {"x": {"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}}
    written = init(SCALE, [workload(3), workload(9000, inputs=workload(1)["inputs"] | stored)])
    problem = loaded()
    assert written.ranges and not problem.recorded
    assert torch.equal(problem.inputs(problem.shapes[1], 0, problem.samples.calls[0])[0], x)


def test_stored_floats_are_the_only_ones_if_the_reference_fails_on_drawn_ones():
    save_file({"x": torch.rand(9, 16)}, "set/x.safetensors")
    stored = {"x": {"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}}
    reference = SCALE["reference"].replace("return", "assert x.min() >= 0; return")
    init(SCALE | {"reference": reference}, [workload(9, inputs=workload(1)["inputs"] | stored)])
    assert loaded().recorded == [0]


def refusal(definition, workloads):
    with pytest.raises(UsageError) as raised:
        init(definition, workloads)
    assert not Path("out").exists()
    return str(raised.value)


def with_input(**fields):
    return {"inputs": SCALE["inputs"] | {"x": SCALE["inputs"]["x"] | fields}}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"op_type": "sampling"}, "draws random numbers"),
        ({"layout": "NHD"}, "unknown field `layout`"),
        (with_input(stride=[1]), "unknown field `stride`"),
        (with_input(dtype="half"), "'half'"),
        (with_input(dtype="float4_e2m1"), "x is float4_e2m1"),
        (with_input(shape=["row", "width"]), "'row', which is no axis; did you mean 'rows'"),
        ({"reference": "def forward(x): pass"}, "does not define run"),
        ({"reference": "def run(x:"}, "not valid Python"),
        ({"constraints": ["rows > 100"]}, "line 1 of set/workloads/op.jsonl cannot be used: its axes break"),
        ({"axes": {"rows": VARIABLE, "width": {"type": "expr", "expression": "width + 1"}}}, "by itself"),
        ({"axes": {"rows": VARIABLE, "width": {"type": "expr", "expression": "exit()"}}}, "arithmetic"),
        ({"axes": {"rows": VARIABLE, "width": {"type": "expr", "expression": "rows / 8"}}}, "not a size"),
    ],
)
def test_a_bad_definition_is_refused_with_its_fault(changes, words):
    assert words in refusal(SCALE | changes, [workload(4)])


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (
            workload(2, seed=1),
            "line 2 of set/workloads/op.jsonl cannot be used: Object contains unknown field",
        ),
        (workload("2"), "the axis rows must be a whole number, not '2'"),
        (workload(2, axes={}), "no size for rows"),
        (workload(2, axes={"rows": 2, "width": 8}), "gives width as 8"),
        (workload(2, axes={"rows": 2, "row": 2}), "no axis 'row'"),
        (workload(2, inputs={"y": {"type": "random"}}), "no input 'y'"),
        (workload(2, inputs={"x": {"type": "custom"}}), "no custom_inputs_entrypoint"),
        (workload(2, inputs={}), "shift is a scalar in some workloads, but not in w2"),
    ],
)
def test_a_bad_workload_is_refused_with_its_fault(second, words):
    assert words in refusal(SCALE, [workload(1), second])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (Path.unlink, "the tensor file ./a.safetensors is missing"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "a.safetensors is not a readable"),
        (lambda path: save_file({"offset": torch.ones(3)}, path), "has no tensor 'offsets'"),
        (
            lambda path: save_file({"offsets": torch.ones(3)}, path),
            "float32[3], but the definition makes it int32",
        ),
    ],
)
def test_a_bad_tensor_file_is_named(spoil, words):
    workloads = [segments(0, 2, 5, name="a.safetensors")]
    spoil(Path("set/a.safetensors"))
    assert words in refusal(SEGMENTS, workloads)


def test_the_command_takes_both_files_and_nothing_of_a_kernel():
    definition, workloads = map(str, save(SCALE, [workload(1), workload(8)]))

    def run(*more):
        return CliRunner().invoke(app, ["init", "out", "--definition", definition, *more])

    assert "need each other" in str(run().exception)
    assert "takes no --kernel" in str(run("--workloads", workloads, "--kernel", "ops.py:f").exception)
    assert "its share of the 2 workloads" in run("--workloads", workloads).output


def test_a_solution_names_its_definition_and_runs_the_kernel_on_its_workloads(surveyed_here):
    init(SCALE, [workload(1), workload(8)])
    facts = {"vector instructions": torch.backends.cpu.get_cpu_capability()}
    campaign = Stored(Path("run"), Path("out/problem.py").read_text(), SHAPE, facts=facts)
    campaign.grow(kernel("return torch.addcmul(torch.tensor(shift), x, weight)", "x, weight, shift"), 50)
    for _ in range(2):  # it replaces its own file
        campaign.export("solution.json", format="solution")
    solution = json.loads(Path("solution.json").read_text())
    assert solution["definition"] == "scale_h16" and not solution["spec"]["destination_passing_style"]
    [source], (file, function) = solution["sources"], solution["spec"]["entry_point"].split("::")
    Path(source["path"]).write_text(source["content"])
    module, x, weight = import_file(Path(file)), torch.randn(5, 16), torch.randn(16)
    torch.testing.assert_close(getattr(module, function)(x, weight, 0.5), x * weight + 0.5)
    assert module.calls == {"kernel": 1}


def test_only_an_imported_problem_has_a_solution():
    with pytest.raises(UsageError, match="did not come from `evolve init --definition`"):
        Stored(Path("run")).export("solution.json", format="solution")


def test_fixed_inputs_are_declared_by_their_names():
    files = save(SCALE, [workload(1)])
    with pytest.raises(UsageError, match="'weights', which is no argument; did you mean 'weight'"):
        project.init_from_definition(Path("out"), *files, ["weights"])
    project.init_from_definition(Path("out"), *files, ["weight"])
    assert loaded().fixed == [1]
