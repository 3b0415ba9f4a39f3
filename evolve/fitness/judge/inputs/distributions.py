"""Defines an input distribution, as a change to the problem's own inputs, and the tools to write one."""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from evolve.tensors.spec import is_float8
from evolve.tensors.tolerance import Answer, chunks, widened

Tensors = dict[str, torch.Tensor]  # a call's inputs by their paths, and the learned weights by their names
Change = Callable[[Tensors, torch.Generator], Tensors]  # returns the tensors that it replaces
Transform = Callable[[torch.Tensor, torch.Generator], torch.Tensor]
TIMED_SCALES = (1 / 16, 1 / 4, 1, 3, 8)  # of the problem's inputs; real activations span about this much
_STRUCTURAL_ZEROS = 0.25


@dataclass(frozen=True, eq=False)
class InputDistribution:
    """One way to change a problem's inputs or weights. Its label starts the reason of a rejection."""

    label: str
    change: Change | None = None
    # For values on which the operator may be ill-conditioned, as most unusual ones are. The limits then allow
    # for what a change of one ulp in the inputs does to the reference.
    stress: bool = False
    # What its outputs are held to, beyond the tolerance:
    #   small  outputs that are far smaller than the rest are right at their own scale
    #   zero   the scale is at least that of the usual outputs
    #   nan    only that a NaN reaches the outputs that depend on it
    rule: Literal["small", "zero", "nan"] | None = None
    controls: tuple[Change, ...] = ()  # other changes, whose answers show what depends on what
    # Whether it means anything for this reference. It gets the replaced tensors, and a way to run eager.
    applies: Callable[[Tensors, Callable[[Tensors], Answer]], bool] | None = None
    renews_fixed: bool = False  # the fixed inputs are drawn anew too, or are a recorded call's own


# One distribution in ever milder forms. The first that is in the reference's domain is used.
Variants = Sequence[InputDistribution]
PROBLEM_INPUTS = InputDistribution("the problem's inputs")


def each(paths: Collection[str], transform: Transform) -> Change:
    """Return a change that transforms each of these float tensors.

    `transform` gets the values in float32 or wider, and its result is rounded to the tensor's own dtype.
    8-bit floats saturate. An additive mask keeps its infinities, and a triangle its zeros.
    """

    def change(tensors: Tensors, generator: torch.Generator) -> Tensors:
        changed = {}
        for path in (path for path in paths if path in tensors):
            tensor, dtype = widened(tensors[path]), tensors[path].dtype
            free = tensor.isfinite()
            if has_structural_zeros(tensor):
                free &= tensor != 0
            wide = tensor.where(free, 0).to(torch.promote_types(tensor.dtype, torch.float32))
            new = transform(wide, generator)
            if is_float8(dtype):
                new = new.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
            changed[path] = new.where(free, tensor).to(dtype)
        return changed

    return change


def is_variable(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has floats of 16 bits or more. PyTorch hardly computes with 8-bit ones."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def has_structural_zeros(tensor: torch.Tensor) -> bool:
    """Return whether so many elements are zero that they are a pattern, such as a triangle."""
    return (
        sum(int((widened(chunk) == 0).sum()) for [chunk] in chunks(tensor))
        > _STRUCTURAL_ZEROS * tensor.numel()
    )


def perturbation(paths: Collection[str], *, signed: bool) -> Change:
    """Return a change that leaves no ones or zeros in these tensors. Only zeros may become negative."""

    def perturbed(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        noise = normal(tensor, generator)
        return (tensor * (noise / 4).exp()).where(tensor != 0, (noise if signed else noise.abs()) / 10)

    return lambda tensors, generator: {
        path: perturbed(tensors[path], generator) for path in paths if path in tensors
    }


def timed_variants(paths: Collection[str], scale: float, rng: random.Random) -> Variants:
    """Return inputs for one timed call at about this scale, then variants for narrower domains.

    They differ in their mean and size from every other call's, so that a stale answer fails on them.
    """
    scale, offset = scale * 2 ** rng.uniform(-0.25, 0.25), rng.uniform(-0.5, 0.5)
    label, stress = f"a timed call, with inputs ×{scale:.2g}", scale > 2
    return [
        InputDistribution(label, each(paths, lambda x, _: (x + offset * rms(x)) * scale), stress),
        InputDistribution(label, each(paths, lambda x, _: x * scale), stress),
        InputDistribution("a timed call", each(paths, lambda x, _: x * 2**offset)),
        InputDistribution("a timed call"),
    ]


def recorded_variants(paths: Collection[str], rng: random.Random) -> Variants:
    """Return a recorded call for one timed call: a little smaller, so that a stale answer fails on it."""
    scale = 2 ** rng.uniform(-0.2, 0)
    return [InputDistribution("a recorded call, timed", each(paths, lambda x, _: x * scale), stress=True)]


def nudge(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return a tensor with each value but the zeros moved by one ulp, up or down."""
    if not is_variable(tensor):
        return tensor
    away = normal(tensor, generator).sign_().mul_(torch.inf).nan_to_num_(0, torch.inf, -torch.inf)
    moved = torch.nextafter(tensor, away)
    return moved.where(tensor.isfinite() & moved.isfinite() & (tensor != 0), tensor)


def jitter(tensor: torch.Tensor, generator: torch.Generator, sign: int) -> torch.Tensor:
    """Return a tensor in float64, with each value but the zeros moved by about an ulp."""
    if not is_variable(tensor):
        return tensor
    info, wide = torch.finfo(tensor.dtype), tensor.double()
    ulps = wide.abs().clamp_(info.tiny, info.max).mul_(sign * info.eps).mul_(wide != 0)
    return wide + normal(wide, generator).mul_(ulps)


def normal(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return standard normal noise of a tensor's shape and dtype."""
    return torch.empty_like(like, memory_format=torch.contiguous_format).normal_(generator=generator)


def rms(x: torch.Tensor) -> torch.Tensor:
    """Return the root mean square of a tensor."""
    return x.norm() / x.numel() ** 0.5  # type: ignore[no-any-return]
