"""What the judge learns about a problem before any candidate: whether it can be judged, and its floor."""

from collections.abc import Sequence
from statistics import fmean

import torch
from torch.utils.flop_counter import FlopCounterMode

from evolve.errors import UsageError
from evolve.fitness import trees
from evolve.fitness.judge import hardware
from evolve.fitness.judge.reference import Reference
from evolve.records import Bench, Precision, Shape
from evolve.source import digest


def refuse_if_void(references: Sequence[Reference]) -> None:
    """Zeros, and the answer to other inputs, must each fail somewhere. Otherwise any kernel would pass."""
    zeros_fail = stale_fails = False
    for reference in references:
        first = reference.warm_up().expected
        for case in reference.stability():
            for path, expected in case.expected.items():
                zeros_fail |= bool(expected.fault(torch.zeros_like(expected.truth, dtype=expected.dtype)))
                stale_fails |= path not in first or bool(expected.fault(first[path].truth.to(expected.dtype)))
            if zeros_fail and stale_fails:
                return
    what = "does not depend on its inputs" if zeros_fail else "is zero for every input"
    raise UsageError(f"its output {what}, so no test can tell a right kernel from a wrong one")


def describe(references: Sequence[Reference], device: torch.device, precision: Precision) -> Bench:
    shapes = tuple(_describe_shape(reference, device) for reference in references)
    name, facts = hardware.name(device), hardware.facts(device)
    return Bench(
        key=digest(name, precision, facts["PyTorch"], facts.get("Triton")),
        device="cuda" if device.type == "cuda" else "cpu",
        hardware=name,
        facts=facts,
        precision=precision,
        shapes=shapes,
        eager_us=fmean([shape.eager_us for shape in shapes], [shape.weight for shape in shapes]),
    )


def _describe_shape(reference: Reference, device: torch.device) -> Shape:
    assert reference.eager_us
    inputs = trees.map_tensors(torch.clone, reference.smoke().inputs)
    with FlopCounterMode(display=False) as counter:
        reference.model(*inputs)
    seconds = reference.bytes / hardware.bandwidth(device)
    if flops := counter.get_total_flops():
        floats = (one.dtype for one in trees.tensors(inputs, "").values() if one.is_floating_point())
        seconds = max(seconds, flops / hardware.flop_rate(device, next(floats, torch.float32)))
    spec = reference.shape
    return Shape(
        spec.label,
        reference.signature,
        spec.weight,
        reference.eager_us,
        reference.bytes,
        flops,
        seconds * 1e6,
    )
