"""Detects integer inputs that depend on each other, and so cannot be drawn independently."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path
from typing import Any

import torch

from evolve.backends import backend_of
from evolve.intake.dry_run import DryRun
from evolve.problems import user_code
from evolve.problems.samples import SampledCall, Samples
from evolve.problems.shapes import ShapeSpec
from evolve.tensors import trees

_DRAWS = 4  # at each shape that has a recorded call
_BY_CHANCE = 1e-3
_DIFFERENT = 0.1  # of an output's size
_COLLIDE = "named no place twice"


def why_linked(dry_run: DryRun, integers_only: DryRun, seed: str, *, scatters: bool) -> str | None:
    """Return the evidence that drawn integers lack something that the recorded ones have, if there is any.

    `integers_only` is the same problem with empty tensors for its floats, which are slow to draw.
    """
    assert dry_run.problem.samples
    samples, shapes = dry_run.problem.samples, dry_run.problem.shapes
    recorded = [(shape, calls[0]) for shape in shapes if (calls := samples.at(shape.arguments))]
    for shape, call in recorded:
        if any(dry_run.fault(shape) for _ in range(_DRAWS)) and not dry_run.fault(shape, call):
            return "the reference fails on drawn ones"
    if relation := _lost_relation(integers_only, samples, scatters=scatters):
        return f"{relation} in every recorded call"
    if backend_of(seed).device is None and _seed_needs_recorded(dry_run, seed, recorded):
        return "your kernel agrees with the reference only on recorded ones"
    return None


def _lost_relation(dry_run: DryRun, samples: Samples, *, scatters: bool) -> str | None:
    """Return a relation that all recorded calls have, and that too many draws lack for that to be chance."""
    held, drawn_held, drawn = Counter[str](), Counter[str](), Counter[str]()
    broken = set[str]()
    for number, call in enumerate(samples.calls):
        shape = ShapeSpec(0, dict(call.arguments), 1)
        inputs, stored = dry_run.problem.inputs(shape, number), iter(call.tensors)

        def real(like: torch.Tensor) -> torch.Tensor:
            tensor = next(stored)  # noqa: B023 - it is used up within this pass
            is_drawn = like.is_floating_point()
            return like if is_drawn or not tensor else tensor.restore(samples.blobs, like.device)

        for relation, holds in _relations(trees.map_tensors(real, inputs)):
            held[relation] += 1
            broken |= set() if holds else {relation}
        for draw in range(_DRAWS):
            for relation, holds in _relations(dry_run.problem.inputs(shape, _DRAWS * number + draw)):
                drawn[relation] += 1
                drawn_held[relation] += holds
    chances = {
        relation: ((drawn_held[relation] + 1) / (drawn[relation] + 1)) ** held[relation]
        for relation in held
        if relation not in broken
    }
    if scatters:  # then even a rare collision leaves the answer open
        chances |= {
            relation: 0
            for relation in chances
            if relation.endswith(_COLLIDE) and drawn_held[relation] < drawn[relation]
        }
    return min(
        (relation for relation in chances if chances[relation] < _BY_CHANCE),
        key=chances.__getitem__,
        default=None,
    )


def _relations(inputs: list[Any]) -> Iterator[tuple[str, bool]]:
    """Compare lengths with each other, whether given as such, as offsets or as masks, and with scalars."""
    leaves = trees.leaves(inputs, "input")
    lengths: list[tuple[str, str, torch.Tensor]] = []
    for path, leaf in trees.tensors(inputs, "input").items():
        if leaf.dtype == torch.bool and leaf.ndim > 1:
            lengths.append((path, f"each row's count in {path}", leaf.sum(-1).flatten()))
        elif leaf.dtype in (torch.int32, torch.int64) and leaf.ndim == 1:
            lengths.append((path, path, leaf))
            if (leaf.diff() >= 0).all():
                lengths.append((path, f"each step of {path}", leaf.diff()))
    for (path, name, values), (other_path, other_name, others) in permutations(lengths, 2):
        if path != other_path and len(values) == len(others) > 0:
            yield f"{name} was at most {other_name}", bool((values <= others).all())
            if (name, other_name) == (path, other_path) and path < other_path:
                pairs = torch.stack([values.long(), others.long()], 1)
                yield f"{name} and {other_name} together {_COLLIDE}", len(pairs.unique(dim=0)) == len(pairs)
                yield f"{name} and {other_name} between them {_COLLIDE}", len(pairs.unique()) == pairs.numel()
    for path in (path for path, leaf in leaves.items() if type(leaf) is int):
        yield from (
            (f"{name} was at most {path}", bool((values <= leaves[path]).all()))
            for _, name, values in lengths
        )


def _seed_needs_recorded(dry_run: DryRun, seed: str, recorded: list[tuple[ShapeSpec, SampledCall]]) -> bool:
    """Return whether a kernel in plain PyTorch is right with recorded integers, and wrong with drawn ones."""
    problem = dry_run.problem

    def agrees(shape: ShapeSpec, number: int, call: SampledCall | None) -> bool:
        inputs = problem.inputs(shape, number)
        if call:
            real = iter(trees.tensor_list(problem.inputs(shape, number, call)))
            inputs = trees.map_tensors(lambda drawn: _integers_of(next(real), drawn), inputs)
        try:
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                kinds = user_code.load(seed, Path(folder, "seed.py")).ModelNew, problem.model_class
                ours, theirs = (_results(problem.build(kind, shape), inputs) for kind in kinds)
            return all(_is_close(ours[path], tensor) for path, tensor in theirs.items())
        except (Exception, SystemExit):  # noqa: BLE001 - a kernel may raise anything
            return False

    small = [(shape, call) for shape, call in recorded if dry_run.is_small(shape)]
    draws = [(shape, number, call) for shape, call in small for number in range(_DRAWS)]
    is_wrong = not all(agrees(shape, number, None) for shape, number, _ in draws)
    return is_wrong and all(agrees(*draw) for draw in draws)


def _integers_of(real: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor:
    return drawn if drawn.is_floating_point() else real


def _results(model: torch.nn.Module, inputs: list[Any]) -> dict[str, torch.Tensor]:
    given = trees.map_tensors(torch.clone, inputs)
    return trees.outputs(model(*given), torch.device("cpu")) | trees.tensors(given, "input")


def _is_close(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    ours, theirs = ours.double(), theirs.double()
    size = theirs.nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num(0)
    return torch.allclose(ours, theirs, _DIFFERENT, _DIFFERENT * float(size), equal_nan=True)
