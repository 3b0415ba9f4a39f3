"""What the judge learns about a problem before any candidate: whether it can be judged, and its floor."""

from collections.abc import Sequence
from statistics import fmean

import torch

from evolve.errors import NoStart
from evolve.fitness.judge import flops, hardware
from evolve.fitness.judge.reference import Reference
from evolve.fitness.judge.tolerance import Close, fault_in
from evolve.fitness.shapes import Ranges
from evolve.records import Bench, Bound, Precision, Range, Shape
from evolve.source import digest

_TF32_PRODUCTS_FOR_FLOAT32 = 3
_NEARLY_ZERO = 1e-6


def refuse_if_void(references: Sequence[Reference]) -> None:
    """Zeros, and the answer to other inputs, must each fail somewhere. Otherwise any kernel would pass."""
    zeros_fail = stale_fails = is_sizeable = False
    for reference in references:
        stale = {path: one.truth for path, one in reference.case(reference.stability[0]).expected.items()}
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
    raise NoStart(f"{cause}, so no test can tell a right kernel from a wrong one", "void")


def describe(
    references: Sequence[Reference], ranges: Ranges, device: torch.device, precision: Precision
) -> Bench:
    timed = [reference for reference in references if reference.shape.weight]
    telling = [
        trait
        for trait in timed[0].traits
        if all(trait in one.traits for one in references) and len({one.traits[trait] for one in timed}) > 1
    ]
    shapes = tuple(_describe_shape(reference, telling, device, precision) for reference in timed)
    name, facts = hardware.name(device), hardware.facts(device)
    return Bench(
        key=digest(name, precision, facts["PyTorch"], facts.get("Triton")),
        device="cuda" if device.type == "cuda" else "cpu",
        hardware=name,
        facts=facts,
        precision=precision,
        shapes=shapes,
        eager_us=fmean([shape.eager_us for shape in shapes], [shape.weight for shape in shapes]),
        ranges={name: Range(sizes[0], sizes[-1], sizes.step) for name, sizes in ranges.sizes.items()},
    )


def _describe_shape(
    reference: Reference, traits: Sequence[str], device: torch.device, precision: Precision
) -> Shape:
    assert reference.eager_us
    inputs = reference.case(reference.smoke).inputs
    counts = flops.by_operator(lambda: reference.smoke.oracle.eager(inputs))
    dtype = next(iter(reference.float_dtypes), torch.float32)
    floor_us, bound = floor(reference.bytes_moved, counts, dtype, device, precision)
    return Shape(
        label=reference.shape.label,
        signature=reference.signature,
        weight=reference.shape.weight,
        eager_us=reference.eager_us,
        bytes=reference.bytes_moved,
        flops=sum(counts.values()),
        floor_us=floor_us,
        bound=bound,
        overwrites=reference.overwrites,
        traits={trait: reference.traits[trait] for trait in traits},
    )


def floor(
    bytes_moved: int, counts: dict[str, int], dtype: torch.dtype, device: torch.device, precision: Precision
) -> tuple[float, Bound]:
    """The least time in µs, and what sets it. `counts` are the FLOPs of each operator."""
    moving = bytes_moved / hardware.bandwidth(device)
    computing = sum(count / _flop_rate(op, dtype, device, precision) for op, count in counts.items())
    return 1e6 * max(moving, computing), "memory" if moving >= computing else "compute"


def _flop_rate(operator: str, dtype: torch.dtype, device: torch.device, precision: Precision) -> float:
    """The best that the precision setting allows. PyTorch's convolutions use TF32 by default."""
    if dtype != torch.float32 or device.type == "cpu":
        return hardware.flop_rate(device, dtype, tf32=False)
    if precision == "half":
        return hardware.flop_rate(device, torch.float16, tf32=False)
    tf32 = hardware.flop_rate(device, dtype, tf32=True)
    if precision == "tf32" or "convolution" in operator:
        return tf32
    return max(hardware.flop_rate(device, dtype, tf32=False), tf32 / _TF32_PRODUCTS_FOR_FLOAT32)
