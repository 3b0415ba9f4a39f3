"""Examines a problem before any candidate: whether it can be judged, and the roofline of each shape."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch

from evolve.backends import BACKENDS
from evolve.core.errors import ProblemUnusable
from evolve.core.records import RULES, Bench, Precision, Range, Shape, UnlistedShape
from evolve.core.source import digest
from evolve.core.speedup import weighted_mean
from evolve.fitness.judge import hardware
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.remote.runner import CandidateRunner
from evolve.fitness.judge.timing import flops, roofline, untouched
from evolve.fitness.judge.timing.timer import Timer
from evolve.problems.loading import LoadedProblem
from evolve.tensors.tolerance import Close, fault_in

_NEARLY_ZERO = 1e-6
_UNLISTED_SHARE = 0.2  # of the calls that a kernel's time is the mean of
_GPU_LAUNCH_BYTES, _CPU_LAUNCH_BYTES = 16 << 20, 128 << 10  # what each moves in the time of an empty call


def refuse_if_degenerate(references: Sequence[Reference]) -> None:
    """Raise ProblemUnusable if zeros, or the answer to other inputs, would pass every case."""
    zeros_fail = stale_fails = is_sizeable = False
    for reference in references:
        stale = {
            path: answer.truth for path, answer in reference.case(reference.stability[0]).expected.items()
        }
        for recipe in reference.stability:
            for path, expected in reference.case(recipe).expected.items():
                zeros_fail = zeros_fail or bool(fault_in(torch.zeros_like(expected.truth), expected))
                is_sizeable = is_sizeable or (isinstance(expected, Close) and expected.scale > _NEARLY_ZERO)
                stale_fails = stale_fails or path not in stale or bool(fault_in(stale[path], expected))
            if zeros_fail and stale_fails:
                return
    if zeros_fail:
        cause = "its output does not depend on its inputs, within rounding"
    elif is_sizeable:
        cause = "PyTorch's own rounding errors are about as large as its output"
    else:
        cause = "its output is zero for every input, within rounding"
    raise ProblemUnusable(f"{cause}, so no test can tell a right kernel from a wrong one", "void")


def unlisted_weights(listed: Sequence[Reference], unlisted: Sequence[Reference], *, gpu: bool) -> list[float]:
    """Return the weights of the unlisted sizes. One that is larger than the listed shapes gets less.

    They follow from sizes and not from times, so that every run of a campaign has the same ones.
    """
    weights = [reference.shape.weight for reference in listed]
    launch = _GPU_LAUNCH_BYTES if gpu else _CPU_LAUNCH_BYTES
    usual = fmean([reference.bytes_moved + launch for reference in listed], weights)
    total = sum(weights) * _UNLISTED_SHARE / (1 - _UNLISTED_SHARE)
    return [total / len(unlisted) * min(1, usual / (other.bytes_moved + launch)) for other in unlisted]


def describe(
    references: Sequence[Reference],
    unlisted: Sequence[Timer],
    problem: LoadedProblem,
    precision: Precision,
    recorded_calls: int,
) -> Bench:
    """Return the record of where and how this problem is measured."""
    device = problem.device
    hardware.forget_rates()  # an earlier try may have measured them under another program's load
    timed = [reference for reference in references if reference.shape.weight]
    distinguishing = [
        trait
        for trait in timed[0].traits
        if all(trait in reference.traits for reference in references)
        and len({reference.traits[trait] for reference in timed}) > 1
    ]
    shapes = tuple(_describe_shape(reference, distinguishing, problem, precision) for reference in timed)
    name, facts = hardware.name(device), hardware.facts(device)
    others = tuple(
        UnlistedShape(timer.reference.shape.label, timer.weight, timer.reference.eager_us or 0)
        for timer in unlisted
    )
    every: list[Shape | UnlistedShape] = [*shapes, *others]
    calls = problem.samples.calls if problem.samples else None
    # Earlier releases hardly varied quantised data, so their verdicts on it must not count.
    quantised = ["quantised"] * any(reference.roles.has_quantised_data for reference in references)
    return Bench(
        key=digest(name, precision, facts["PyTorch"], facts.get("Triton"), RULES, calls, *quantised),
        device="cuda" if device.type == "cuda" else "cpu",
        hardware=name,
        facts=facts,
        precision=precision,
        shapes=shapes,
        eager_us=weighted_mean([shape.eager_us for shape in every], every),
        ranges={name: Range(sizes[0], sizes[-1], sizes.step) for name, sizes in problem.ranges.sizes.items()},
        rules=RULES,
        unlisted=others,
        assumptions=tuple(
            dict.fromkeys(text for reference in references for text in reference.roles.assumptions)
        ),
        recorded_calls=recorded_calls,
        fixed_inputs=tuple(
            dict.fromkeys(path for reference in references for path in reference.fixed_inputs)
        ),
        untimed_shapes=len(references) - len(timed),
    )


def with_plain_times(bench: Bench, eager: CandidateRunner) -> Bench:
    """Return the bench with the times of an empty call, and of a plain read of each shape's bytes."""
    if bench.device == "cuda" and BACKENDS["cuda"].missing_tool("cuda"):
        return bench
    shapes = [replace(shape, cold_read_us=eager.time_plain_read(shape.bytes)) for shape in bench.shapes]
    return replace(bench, shapes=tuple(shapes), empty_call_us=eager.time_plain_read(0))


def _describe_shape(
    reference: Reference, traits: Sequence[str], problem: LoadedProblem, precision: Precision
) -> Shape:
    assert reference.eager_us
    # Indices and lengths decide how much work there is, so every judge counts on the same ones.
    inputs, device = problem.inputs(reference.shape, seed=0), problem.device
    moved = max(reference.bytes_moved - untouched.count(reference.smoke.oracle, inputs), 0)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    counts = flops.by_operator(lambda: reference.smoke.oracle.eager(inputs))
    floor_us, bound = roofline.floor(moved, counts, reference.compute_dtype, device, precision)
    return Shape(
        label=reference.shape.label,
        signature=reference.signature,
        weight=float(reference.shape.weight),
        eager_us=reference.eager_us,
        bytes=moved,
        flops=sum(counts.values()),
        floor_us=floor_us,
        bound=bound,
        overwrites=reference.overwrites,
        traits={trait: reference.traits[trait] for trait in traits},
    )
