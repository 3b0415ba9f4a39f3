import shutil
from importlib import util

import msgspec
import pytest
from support.command import evolve as command
from support.command import evolve_json
from support.judging import accepted, kernel, open_judge, rejection
from support.kernels import CPP, CUDA, DOUBLING, TRITON

import evolve
from evolve.cli import output
from evolve.core.records import Verdict
from evolve.native import _cubin
from evolve.problems import library


@pytest.fixture(scope="module")
def judge():
    with open_judge(DOUBLING, "cpu") as opened:
        yield opened


def test_a_kernel_may_rely_on_no_more_alignment_than_an_export_checks(judge):
    def relying_on(alignment):
        return judge.evaluate(kernel(f"assert x.data_ptr() % {alignment} == 0\nreturn 2 * x"))

    accepted(relying_on(16))
    assert "AssertionError" in rejection(relying_on(32))


def test_cpp_is_timed_with_feedback(judge):
    verdict = accepted(judge.evaluate(CPP))
    [timing] = verdict.timings
    assert timing.low_us <= timing.time_us == verdict.time_us <= timing.high_us
    assert timing.gb_per_s == pytest.approx(32000 / timing.time_us / 1e3)
    assert (timing.bound, timing.tflop_per_s, verdict.own_share) == ("memory", None, 1)


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("2 * x[i];", "2 * x[i]", "error: expected"),
        (
            "i < n; ++i) out[i] = 2 * x[i];",
            "i <= n; ++i) out[i] = i < n ? 2 * x[i] : 0;",
            "4 bytes past the end of a float32[4000]",
        ),
        ("2 * x[i];", "2 * x[i];\nx[-1] = 0;", "wrote out of bounds, beside input[0]"),
    ],
)
def test_faults_in_cpp_are_named(judge, right, wrong, reason):
    source = CPP.replace(right, wrong)
    assert reason in rejection(judge.evaluate(source))


@pytest.mark.skipif(not util.find_spec("triton"), reason="needs Triton")
def test_triton_is_checked_in_the_interpreter_and_given_no_time(judge):
    verdict = accepted(judge.evaluate(TRITON))
    assert (verdict.time_us, verdict.confirmed) == (None, False)
    assert "are wrong" in rejection(judge.evaluate(TRITON.replace("2 * x", "3 * x")))
    tuned = "@triton.autotune([triton.Config({'BLOCK': size}) for size in (1024, 2048)], ['n'])\n@triton.jit"
    accepted(judge.evaluate(TRITON.replace("@triton.jit", tuned).replace(", BLOCK=1024", "")))


@pytest.mark.skipif(not (_cubin.nvcc() or _cubin.nvrtc_version()), reason="needs a CUDA compiler")
def test_cuda_is_compiled_and_given_no_time(judge):
    verdict = accepted(judge.evaluate(CUDA))
    assert verdict.time_us is None
    assert "compiled, but not run" in verdict.notes[0]
    assert rejection(judge.evaluate(CUDA.replace("by * x", "oops * x"))).count("oops") >= 2


@pytest.mark.skipif(not shutil.which("ninja"), reason="needs ninja")
def test_load_inline_builds_and_imports_an_extension(judge):
    """It leaves out torch/extension.h, which alone takes most of a minute to compile."""
    top = """
        from torch.utils.cpp_extension import load_inline
        code = "#include <pybind11/pybind11.h>\\nint two() { return 2; }"
        extension = load_inline(
            "two", code, functions=["two"], no_implicit_headers=True, with_pytorch_error_handling=False
        )
    """
    accepted(judge.evaluate(kernel("return extension.two() * x", top=top)))


def test_settings_can_forbid_resting_on_pytorch():
    with open_judge(DOUBLING, "cpu", min_own_share=0.9) as judge:
        accepted(judge.evaluate(CPP))
        assert "0% of its time is in its own kernels, but 90% must be" in rejection(
            judge.evaluate(kernel("return 2 * x"))
        )


@pytest.mark.parametrize("name", ["softmax", "layernorm", "matmul"])
def test_the_librarys_cpp_seeds_are_correct(name):
    verdict = accepted(evolve.check(name, library.locate(name).with_name("seed_cpp.py"), device="cpu"))
    assert (verdict.timings[0].tflop_per_s is not None) == (name == "matmul")


def test_check_prints_the_verdict_and_exits_by_it(workspace, capsys):
    check = ("check", "toy", "toy/seed.py", "--device", "cpu")
    verdict = evolve_json(*check, "--compile")
    assert (verdict["ok"], verdict["stage"], verdict["reason"]) == (True, None, None)
    assert verdict["time_us"] > 0 and verdict["speedup"] > 0
    assert verdict["baselines"][0]["time_us"] > 0
    output.verdict(msgspec.convert(verdict, Verdict))
    assert "of the roofline" in capsys.readouterr().out
    (workspace / "toy/seed.py").write_text(kernel("return x"))
    assert command(*check, status=1).stdout.startswith("rejected at smoke")
