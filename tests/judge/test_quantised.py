"""Quantised values and their scales are each varied as real ones vary, and fixed inputs may be repacked."""

import pytest
import torch
from support.judging import DEVICES, accepted, faults, kernel, open_judge, problem, reference_for, rejection

from evolve import UsageError
from evolve.fitness.judge import hardware
from evolve.fitness.judge.answers.oracle import Oracle
from evolve.fitness.judge.timing import roofline, untouched
from evolve.problems.loading import LoadedProblem

CPU = torch.device("cpu")
FP8 = "FP8 = torch.float8_e4m3fn"
# Decodes e4m3 from its bits. Each flag leaves out one thing that randn's values hardly ever show.
DECODE = f"""{FP8}
def decode(x, subnormals=True, top=15, nan=True):
    bits = x.view(torch.uint8).int()
    exponent, mantissa = (bits >> 3) & 15, (bits & 7).float()
    normal = (1 + mantissa / 8) * 2.0 ** (exponent.clamp(max=top) - 7)
    size = torch.where(exponent > 0, normal, mantissa / 512 * subnormals)
    size = size.masked_fill(((bits & 127) == 127) & nan, torch.nan)
    return torch.where(bits > 127, -size, size)
"""
MATMUL = "return (({a} @ {b}.T) * a_scale * b_scale.T).bfloat16()"
MATMUL_ARGUMENTS = "a, b, a_scale, b_scale"
MATMUL_INPUTS = "(4 * torch.randn(8, 64)).to(FP8), (4 * torch.randn(16, 64)).to(FP8), torch.rand(8, 1) + 0.5, torch.rand(16, 1) + 0.5"  # noqa: E501
FP8_MATMUL = problem(MATMUL.format(a="a.float()", b="b.float()"), MATMUL_INPUTS, MATMUL_ARGUMENTS, top=FP8)
INT4 = """
    self.packed = nn.Parameter(torch.randint(256, [16, 32], dtype=torch.uint8), requires_grad=False)
    self.zeros = nn.Parameter(torch.randint(5, 11, [16, 1], dtype=torch.int32), requires_grad=False)
    self.scales = nn.Parameter(torch.rand(16, 1) / 8 + 0.01)
"""
INT4_FORWARD = """
    levels = torch.cat([self.packed & 15, self.packed >> 4], 1).to(x.dtype)
    return x @ ((levels - {zeros}) * {scales}).T
"""


@pytest.mark.parametrize("device", DEVICES)
def test_8_bit_floats_get_their_whole_range(tmp_path, device):
    decoders = ["decode({})", "decode({}, subnormals=False)", "decode({}, top=14)", "decode({}, nan=False)"]
    kernels = [
        kernel(MATMUL.format(a=decoder.format("a"), b=decoder.format("b")), MATMUL_ARGUMENTS, top=DECODE)
        for decoder in decoders
    ]
    sums_in_half = MATMUL.format(a="a.half()", b="b.half()")
    right, flushed, low, no_nan, half = faults(
        FP8_MATMUL, [*kernels, kernel(sums_in_half, MATMUL_ARGUMENTS)], tmp_path, device
    )
    assert right is None and "subnormal" in flushed and "a few NaN in input[0]" in no_nan
    assert "8-bit floats over their range, up to 100%" in low and "8-bit floats" in half


@pytest.mark.parametrize("device", DEVICES)
def test_scales_vary_in_size_but_are_not_stressed_as_data(tmp_path, device):
    dequantised = "return ((a.float() * {}) @ (b.float() * b_scale).T).bfloat16()"
    scales = [
        "a_scale.abs()",
        "a_scale.clamp(max=4)",
        "a_scale.clamp(min=0.005)",
        "(a_scale * a_scale / a_scale)",
    ]
    kernels = [kernel(dequantised.format(scale), MATMUL_ARGUMENTS) for scale in scales]
    positive, capped, floored, divides = faults(FP8_MATMUL, kernels, tmp_path, device)
    assert positive is None and "the scales input[2] ×1000" in capped
    assert "the scales input[2] ×0.001" in floored and "with some zeros" in divides


@pytest.mark.parametrize(
    ("forward", "inputs", "scales"),
    [
        ("return x.float() * y.repeat_interleave(16, 1)", "torch.randn(8, 64).to(FP8), torch.rand(8, 4)", 1),
        ("return ((x >> 4) & 15) * y", "torch.randint(2**31, [8, 64]).int(), torch.ones(8, 1)", 1),
        ("return x.float() * y", "torch.randn(8, 64).to(FP8), torch.randn(64)", 0),
        ("return x.float() * y", "torch.randn(8, 64).to(FP8), torch.rand(8, 64)", 0),
        ("return F.rms_norm(x.float(), [64]) * y", "torch.randn(8, 64).to(FP8), torch.rand(64)", 0),
        ("return (x[:, None] * y).sin()", "torch.randint(99, [64]), torch.rand(8)", 0),
        ("return x * y", "torch.randint(2, [8, 64], dtype=torch.uint8), torch.rand(64)", 0),
    ],
    ids=["by block", "of packed bits", "signed", "as large", "after a norm", "of positions", "under a mask"],
)
def test_only_a_smaller_positive_factor_of_quantised_values_is_a_scale(tmp_path, forward, inputs, scales):
    with torch.no_grad():
        roles = reference_for(problem(forward, inputs, "x, y", top=FP8), tmp_path, "cpu")[1].roles
    assert roles.scales == ["input[1]"] * scales and ("input[1]" in roles.continuous) != scales
    assert ("input[1] holds scales, which are finite and not negative" in roles.assumptions) == scales


def int4(zeros="self.zeros", scales="self.scales"):
    return INT4_FORWARD.format(zeros=zeros, scales=scales)


@pytest.mark.parametrize("device", DEVICES)
def test_weights_of_integers_get_other_values_unless_they_are_declared(tmp_path, device):
    source = problem(int4(), "torch.randn(4, 64)", init=INT4)
    forwards = [int4(scales="self.scales.abs()"), int4(zeros="(self.zeros & 15)")]
    kernels = [kernel(forward, init=INT4) for forward in forwards]
    right, narrow = faults(source, kernels, tmp_path, device)
    assert right is None and narrow.startswith("zeros from -255 to 255")
    declared = source + "def get_structured_inputs(): return {'zeros': 'from 0 to 15'}"
    assert faults(declared, kernels, tmp_path, device) == [None, None]
    with pytest.raises(UsageError, match="'zero', which is no weight of Model; did you mean 'zeros'"):
        faults(declared.replace("'zeros'", "'zero'"), [], tmp_path, device)


@pytest.mark.parametrize("device", DEVICES)
def test_an_8_bit_parameter_keeps_its_dtype_and_is_varied_in_a_real_judge(device):
    init = """
        self.weight = nn.Parameter((4 * torch.randn(16, 64)).to(FP8), requires_grad=False)
        self.scale = nn.Parameter(torch.rand(16) + 0.5)
    """
    forward = "return (x.float() @ {}.T * self.scale).to(x.dtype)"
    source = problem(forward.format("self.weight.float()"), "torch.randn(4, 64)", init=init, top=FP8)
    source += "def get_shapes(device): return [{'dtype': torch.bfloat16}]"
    right, wrong = (
        kernel(forward.format(f"decode(self.weight, top={top})"), init=init, top=DECODE) for top in (15, 14)
    )
    with open_judge(source, device) as judge:
        accepted(judge.evaluate(right))
        assert rejection(judge.evaluate(wrong)).startswith("values: 8-bit floats over their range")


def test_the_roofline_takes_the_dtype_of_the_data_and_not_of_the_scales(tmp_path, monkeypatch):
    weight_only = problem(
        "return x @ (w.float() * scale).T.to(x.dtype)",
        "torch.rand(16, 1), torch.randn(16, 64).to(FP8), torch.randn(4, 64).bfloat16()",
        "scale, w, x",
        top=FP8,
    )
    with torch.no_grad():
        both, one = (reference_for(source, tmp_path, "cpu")[1] for source in (FP8_MATMUL, weight_only))
    monkeypatch.setattr(hardware, "flop_rate", lambda _, dtype, tf32: {torch.bfloat16: 1e14}[dtype])
    monkeypatch.setattr(hardware, "bandwidth", lambda device: 1e12)
    floors = [
        roofline.floor(1, {"mm": 10**10}, reference.compute_dtype, torch.device("cuda"), "strict")[0]
        for reference in (both, one)
    ]
    assert floors == pytest.approx([50, 100])


def test_the_unread_pages_of_an_8_bit_cache_are_not_counted(tmp_path):
    source = problem(
        "return x[at].float()", "torch.randn(64, 32).to(FP8), torch.tensor([3, 9])", "x, at", top=FP8
    )
    loaded = LoadedProblem(source, tmp_path, CPU)
    with torch.no_grad():
        oracle = Oracle(loaded.model_class(), "strict", CPU)
        assert untouched.count(oracle, loaded.inputs(loaded.shapes[0], 0)) == 62 * 32


LINEAR = problem(
    "return x @ w.T * gain",
    "torch.randn(rows, 16), torch.randn(8, 16), torch.ones(8)",
    "x, w, gain",
    keywords="rows=4",
)
FIXED = LINEAR + "def get_fixed_inputs(): return [1, 2]\n"


def repacking(forward="return x @ self.packed", packed="(w.T * gain).clone()", on="self"):
    forward = f"if not hasattr({on}, 'packed'): {on}.packed = {packed}\n{forward.replace('self', on)}"
    return kernel(forward, "x, w, gain")


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_may_repack_fixed_inputs_once_for_each_model(device):
    with open_judge(FIXED + "def get_ranges(device): return {'rows': (3, 5)}", device) as judge:
        assert judge.bench.fixed_inputs == ("input[1]", "input[2]")
        accepted(judge.evaluate(repacking()))
        assert rejection(judge.evaluate(repacking(on="ModelNew"))).startswith(
            "values: weights of either sign"
        )
        at_one_size = repacking("return x @ self.packed * (len(x) == self.rows)").replace(
            "(w.T * gain).clone()", "(w.T * gain).clone(); self.rows = len(x)"
        )
        assert "an unlisted size" in rejection(judge.evaluate(at_one_size))


def test_fixed_inputs_that_are_drawn_as_ones_still_get_other_values(tmp_path):
    forwards = ["return x @ w.T * gain", "return x @ w.T * gain.sign()"]
    right, wrong = faults(FIXED, [kernel(forward, "x, w, gain") for forward in forwards], tmp_path, "cpu")
    assert right is None and wrong.startswith("other fixed inputs")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (FIXED.replace("[1, 2]", "[3]"), "lists 3, but there are 3 inputs"),
        (FIXED.replace("w.T * gain", "w.mul_(2).T"), r"input\[1\], but the reference writes to it"),
    ],
)
def test_an_input_that_cannot_be_fixed_is_refused(tmp_path, source, words):
    with pytest.raises(UsageError, match=words):
        faults(source, [], tmp_path, "cpu")


def test_the_interpreter_keeps_an_8_bit_nan():
    source = problem("return x.float()", "torch.randn(64).to(FP8)", top=FP8)
    widening = """
        import triton, triton.language as tl

        @triton.jit
        def widen(x, out):
            tl.store(out + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)).to(tl.float32))
    """
    with open_judge(source, "cpu") as judge:
        accepted(judge.evaluate(kernel("widen[(1,)](x, out := torch.empty(64))\nreturn out", top=widening)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_value_at_a_tie_may_round_either_way_but_none_may_be_truncated(tmp_path, device):
    forward = """
        peak = x.abs().amax(1, keepdim=True).float().clamp(min=1e-4)
        return ({} @ w) * peak / 127
    """
    inputs = "(torch.randn(32, 256) * 8).round().div(8).half(), torch.randn(256, 16)"  # many ties
    source = problem(forward.format("(x.float() / (peak / 127)).round()"), inputs, "x, w")
    roundings = ["(x.float() * (127 / peak)).round()", "(x.float() / (peak / 127)).trunc()"]
    kernels = [kernel(forward.format(rounding), "x, w") for rounding in roundings]
    by_reciprocal, truncating = faults(source, kernels, tmp_path, device)
    assert by_reciprocal is None and truncating


@pytest.mark.parametrize("device", DEVICES)
def test_the_wide_limits_of_a_cast_to_8_bits_pass_no_bias(tmp_path, device):
    forward = """
        assert x.dtype == torch.bfloat16  # like _scaled_mm, it has no float64 form
        scale = x.abs().amax().clamp(min=1e-6) / 448
        return ((x{} / scale).clamp(-448, 448).to(FP8).to(x.dtype) @ w) * scale * {}
    """
    source = problem(
        forward.format("", 1),
        "torch.randn(16, 128).bfloat16(), torch.randn(128, 32).bfloat16()",
        "x, w",
        top=FP8,
    )
    kernels = [kernel(forward.format(*parts), "x, w", top=FP8) for parts in [(".float()", 1), ("", 1.03)]]
    right, too_large = faults(source, kernels, tmp_path, device)
    assert right is None and "too large on the whole" in too_large


def test_a_bias_in_a_few_written_slots_is_not_hidden_by_the_rest_of_the_cache(tmp_path):
    forward = "cache[5:21] = (x * {}).clamp(-448, 448).to(FP8)"
    inputs = "torch.randn(16, 128), torch.randn(4096, 128).to(FP8)"
    kernels = [kernel(forward.format(factor), "x, cache", top=FP8) for factor in (1, 0.95)]
    source = problem(forward.format(1), inputs, "x, cache", top=FP8)
    with torch.no_grad():
        reference = reference_for(source, tmp_path, "cpu")[1]
        case, found = reference.case(reference.smoke), []
        for code in kernels:
            exec(code, names := {})
            names["ModelNew"]()(case.inputs[0], cache := case.inputs[1].clone())
            found.append(case.check({"input[1]": cache})[1].fault)
    assert found[0] is None and "too small on the whole" in found[1]


def test_a_parameter_of_indices_is_shuffled(tmp_path):
    init = """
        self.groups = nn.Parameter(torch.arange(64) // 16, requires_grad=False)
        self.scales = nn.Parameter(torch.randn(4))
    """
    forwards = ["return x * self.scales[self.groups]", "return x * self.scales.repeat_interleave(16)"]
    source = problem(forwards[0], "torch.randn(4, 64)", init=init)
    right, in_order = faults(source, [kernel(forward, init=init) for forward in forwards], tmp_path, "cpu")
    assert right is None and in_order.startswith("groups in another pattern")
