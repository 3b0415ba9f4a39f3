"""`ablate` and `explain`, with a real judge and real machine code."""

import shutil
from pathlib import Path

import pytest
from support.command import evolve
from support.stored import HOSTILE, Stored
from support.toy import CLOCKED_SEED, PROBLEM

from evolve import Campaign, UsageError
from evolve.core.records import Disassembly, KernelUse
from evolve.experiments.reversal import revert
from evolve.mutators import UnusableReply
from evolve.native import _cubin

SHOWCASE = Path(__file__).parents[2] / "showcase"


@pytest.mark.parametrize(
    ("before", "after", "final", "expected"),
    [
        ("a b c", "a B c", "x a B c y", "x a b c y"),
        ("a c", "a b c", "a b C", "a C"),
        ("a b c", "a c", "x a c", "x a b c"),
        ("a b", "b", "b c", "a b c"),
        ("a b c", "a B c", "a BB c", None),
        ("a b c", "a c", "a x c", None),
        ("a d", "a b c d", "a b x c d", None),
        ("a", "a K=1#tune:1,2", "a K=2#tune:1,2", "a"),
        ("K=1#tune:1 L=1#tune:1", "K=2#tune:1 L=2#tune:1", "K=3#tune:1 L=2#tune:1", "K=3#tune:1 L=1#tune:1"),
    ],
)
def test_a_change_comes_back_out_unless_later_ones_build_on_its_lines(before, after, final, expected):
    sources = [text.replace(" ", "\n") for text in (before, after, final)]
    if expected:
        assert revert(*sources).split("\n") == expected.split()
    else:
        with pytest.raises(UnusableReply):
            revert(*sources)


def test_ablate_measures_each_idea_in_the_final_kernel_and_explain_reads_its_code(tmp_path):
    campaign, source, parents = Stored(tmp_path / "run", PROBLEM), CLOCKED_SEED, []
    steps = [
        ("", "", 9000, {}),
        ("SHORTCUT = 1", "SHORTCUT = 2", 5000, {}),
        ("SHORTCUT = 2", "SHORTCUT = 4", 3000, {}),
        ("REPEATS = 4096", "REPEATS = 1024", 900, {"mutator": "tune", "idea": "REPEATS 4096 → 1024"}),
        ("REPEATS = 1024", "REPEATS = 256", 300, {"mutator": "tune", "idea": "REPEATS 1024 → 256"}),
        ("import torch\n", "import torch\nimport mathematics\n", None, {"tags": ["tensor-cores"]}),
        ("import mathematics", "import math", 299, {"mutator": "repair"}),
        ("x.numel()", "math.prod(x.shape)", 298, {"idea": HOSTILE, "tags": ["loops"]}),
    ]
    for old, new, time_us, plan in steps:
        source = source.replace(old, new)
        parents = [campaign.grow(source, time_us, *parents, **plan)]
    overwritten, shortcut, tuning, needed, idle = campaign.ablate()
    assert (overwritten.outcome, overwritten.reason) == ("inseparable", "later changes rewrote its lines")
    assert "SHORTCUT = 2" in shortcut.source and "x.numel()" in idle.source
    assert (tuning.idea, len(tuning.steps)) == ("REPEATS 4096 → 256", 2)
    assert (
        tuning.interval[0] < tuning.worth < tuning.interval[1] and tuning.worth > 2
    )  # it does 16 times the work
    assert (needed.outcome, len(needed.steps)) == ("needed", 2) and "NameError" in needed.reason
    assert campaign.status().evaluations == len(steps)

    explanation = campaign.explain()
    assert explanation.seed.instructions["in all"] > 10
    assert [(claim.tag, claim.borne_out) for claim in explanation.claims] == [
        ("tensor-cores", False),
        ("loops", None),
    ]

    stored = list(campaign.records())
    printed = evolve("ablate", campaign.folder).stdout + evolve("explain", campaign.folder).stdout
    assert list(campaign.records()) == stored
    for expected in (
        "cannot be taken out alone",
        f"worth {tuning.worth:.2f}×",
        "tensor-cores: CONTRADICTED",
    ):
        assert expected in printed
    assert "\x1b" not in printed
    with pytest.raises(UsageError, match="runs on cpu"):
        campaign.ablate(device="cuda")


@pytest.mark.parametrize(
    ("tag", "counts", "kernels", "borne_out"),
    [
        ("tensor-cores", {"tensor cores": 8}, [True], True),
        ("tensor-cores", {"tensor cores": 0}, [True], False),
        ("tensor-cores", {"tensor cores": 0}, [True, False], None),  # cuBLAS may use them
        ("tma-loads", {"async copies": 4, "TMA copies": 0}, [True], False),
        ("no-shuffles", {"shuffles": 0}, [True], None),
        ("tensor-cores", {"tensor cores": 0}, [False], None),
        ("fusion", {}, [True], True),
        ("fusion", {}, [True, True], False),
        ("softmax", {"async copies": 0}, [True], None),
    ],
)
def test_a_tag_is_flagged_only_where_the_facts_refute_it(tmp_path, tag, counts, kernels, borne_out):
    def profile(owners):
        return {
            "kernels": tuple(KernelUse("k", 1, 1, own) for own in owners),
            "own_share": sum(owners) / len(owners),
        }

    campaign = Stored(tmp_path / "run", device="cuda")
    seed = campaign.grow("A = 1", 100, **profile([True, True]))
    winner = campaign.grow("A = 2", 50, seed, tags=[tag], **profile(kernels))
    campaign.append(*(Disassembly(id, "a GPU", {"in all": 99, **counts}) for id in (seed, winner)))
    assert [claim.borne_out for claim in campaign.explain().claims] == [borne_out]


@pytest.mark.skipif(not _cubin.nvcc(), reason="needs nvcc")
def test_instructions_are_counted_for_the_launched_kernel_alone(tmp_path):
    from evolve.fitness.worker.disassembly import in_cubins

    source = r"""
    extern "C" __global__ void plain(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x]; }
    extern "C" __global__ void fancy(const float4* x, float4* y) {
        __shared__ float4 tile[32];
        unsigned to = __cvta_generic_to_shared(tile + threadIdx.x);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.wait_all;" :: "r"(to), "l"(x));
        float4 v = x[threadIdx.x];
        unsigned a = tile[0].x;
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4}, {%4}, {%0,%1,%2,%3};"
            : "+f"(v.x), "+f"(v.y), "+f"(v.z), "+f"(v.w) : "r"(a));
        y[threadIdx.x] = v;
    }"""
    cubin, _ = _cubin.compile_cubin(source, "90a", [])
    plain, fancy = (in_cubins({name: cubin}, tmp_path) for name in ("plain", "fancy"))
    kinds = ("narrow loads", "wide loads", "wide stores", "tensor cores", "async copies")
    assert [[counts[kind] for kind in kinds] for counts in (plain, fancy)] == [
        [1, 0, 0, 0, 0],
        [0, 1, 1, 1, 1],
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "kind"), [("layernorm", "wide loads"), ("matmul", "tensor cores")])
def test_explain_reads_triton_and_cuda_on_the_gpu(tmp_path, name, kind):
    explanation = Campaign(shutil.copytree(SHOWCASE / name, tmp_path / name)).explain(
        device="cuda", again=True
    )
    assert explanation.winner.instructions[kind] > 0 < explanation.seed.instructions["in all"]
