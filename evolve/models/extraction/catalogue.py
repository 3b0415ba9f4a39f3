"""The distinct calls of a model. Each is checked once, when it is first met."""

import inspect
import keyword
import re
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import get_testing_overrides

from evolve.core.records import Bound
from evolve.fitness.judge.timing import flops, roofline
from evolve.models.distances import distance
from evolve.models.extraction.calls import Call
from evolve.models.extraction.samples import Sample
from evolve.models.tracing import program
from evolve.models.tracing.arguments import TENSOR, Opaque, layout_of, take_apart
from evolve.models.tracing.probe import prober
from evolve.models.tracing.program import Program
from evolve.models.tracing.tracer import Tracer
from evolve.tensors import trees, weights

_TAKEN_NAMES = re.compile(r"t\d+|torch|F|nn|self|shape")
_NEEDS_SORTED_INPUTS = re.compile(r"\b(embedding_bag|searchsorted|bucketize)\(")
_PRODUCTS = re.compile(r"(linear|matmul|b?mm|addmm|baddbmm|einsum|conv\w+|\w+_attention(_forward)?)")
_REPLAY_TOLERANCE = 0.02  # of the results' size; far above rounding, and far below another function


class Seen(NamedTuple):
    """One call, as it was made."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Catalogue:
    def __init__(self, model: nn.Module) -> None:
        self._weight_names = {id(one): name for name, one in weights.named(model).items()}
        self._calls: dict[object, Call | None] = {}
        self._counts: dict[object, dict[str, int]] = {}

    def call_of(self, tracer: Tracer, start: int, seen: Seen, module: nn.Module | None) -> Call | None:
        """Of the steps from `start` on. None if no kernel could take their place."""
        inputs: list[torch.Tensor] = []
        results: list[torch.Tensor] = []
        held = {} if module is None else weights.named(module)
        try:
            take_apart((seen.args, seen.kwargs), inputs)
            take_apart(seen.result, results)
            written, used = program.write(tracer, start, inputs, held, results)
        except Opaque:
            return None
        inputs += [held[name] for name in used]
        [device, *others] = {one.device for one in inputs + results}
        if others or torch.is_autocast_enabled(device.type):
            return None
        if (key := (written.digest, *map(layout_of, inputs))) not in self._calls:
            self._calls[key] = self._checked(written, inputs, _parameter_names(seen) + used, results)
        return self._calls[key]

    def cost_of(self, name: str, seen: Seen, *, writes: bool) -> tuple[str, tuple[float, Bound]]:
        """The shapes and the floor of an operator that is no Call."""
        made, given = (
            [one for one in trees.tensors(tree, "").values() if one.layout is torch.strided]
            for tree in (seen.result, [seen.args, seen.kwargs])
        )
        if not given:
            return "", (0.0, "memory")
        shapes = ", ".join(map(trees.describe, given))
        if _PRODUCTS.fullmatch(name) and not writes and (name, shapes) not in self._counts:
            self._counts[name, shapes] = flops.by_operator(lambda: seen.function(*seen.args, **seen.kwargs))
        return shapes, _floor([*made, *given], self._counts.get((name, shapes), {}))

    def _checked(
        self,
        written: Program,
        inputs: Sequence[torch.Tensor],
        names: Sequence[str],
        results: Sequence[torch.Tensor],
    ) -> Call | None:
        """Its program must repeat the results, draw no random numbers, and be known again to `apply`."""
        run, device, text = written.function(), inputs[0].device, "\n".join(written.lines)
        outline = take_apart(((TENSOR,) * len(inputs), {}), [])
        if _NEEDS_SORTED_INPUTS.search(text) or not prober.probe(
            run, None, {}, outline, list(map(layout_of, inputs)), device
        ):
            return None
        again: list[torch.Tensor] = []
        chance = _generators(device)
        counts = flops.by_operator(lambda: again.extend(run(*inputs)))
        if _generators(device) != chance or not all(map(_agree, again, results)):
            return None
        has_labels = bool(re.search(r"\b(cross_entropy|nll_loss)\(", text))
        samples: list[Sample] = []
        for tensor, name in zip(inputs, names, strict=True):
            weight = self._weight_names.get(id(tensor))
            name = _identifier(name or (weight or "x").rpartition(".")[2], [one.name for one in samples])
            samples.append(Sample.of(name, tensor, is_weight=weight is not None, has_labels=has_labels))
        floor, products = _floor([*results, *inputs], counts), sum(map(bool, counts.values()))
        return Call(written, tuple(samples), tuple(map(layout_of, results)), device, floor, products)


def _floor(tensors: Sequence[torch.Tensor], counts: dict[str, int]) -> tuple[float, Bound]:
    dtype = next((one.dtype for one in tensors if one.is_floating_point()), torch.float32)
    moved = sum(min(one.nbytes, one.untyped_storage().nbytes()) for one in tensors)
    device = max((one.device for one in tensors), key=lambda one: one.type == "cuda")
    return (
        roofline.floor(moved, counts, dtype, device, "strict") if device.type != "meta" else (0.0, "memory")
    )


def _generators(device: torch.device) -> list[int]:
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return state.tolist()


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return torch.equal(a, b) or (a.is_floating_point() and distance(a, b) <= _REPLAY_TOLERANCE)


def _parameter_names(seen: Seen) -> list[str]:
    """One for each tensor among the arguments; empty where neither the function nor PyTorch's stub says."""
    function = seen.function.forward if isinstance(seen.function, nn.Module) else seen.function
    try:
        parameters = inspect.signature(get_testing_overrides().get(function, function)).parameters.values()
    except (TypeError, ValueError):
        positional = []
    else:
        positional = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
    named = [*zip([*positional, *[""] * len(seen.args)], seen.args, strict=False), *seen.kwargs.items()]
    return [name for name, value in named for _ in trees.tensors(value, "")]


def _identifier(text: str, taken: Sequence[str]) -> str:
    stem = re.sub(r"\W+", "_", "x" if text in ("input", "self") else text)
    if not stem.isidentifier() or keyword.iskeyword(stem) or _TAKEN_NAMES.fullmatch(stem):
        stem = f"x_{stem}"
    return next(one for one in (f"{stem}{n if n > 1 else ''}" for n in count(1)) if one not in taken)
