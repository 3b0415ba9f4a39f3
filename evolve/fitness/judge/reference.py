"""The reference at one shape: the cases that kernels are tried on, with their right answers."""

import copy
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from evolve.errors import UsageError
from evolve.fitness import precision, trees, weights
from evolve.fitness.arena import raw_bytes
from evolve.fitness.judge import families
from evolve.fitness.judge.families import OWN, SIGNED, Family
from evolve.fitness.judge.tolerance import Expected, is_finite
from evolve.fitness.problem import LoadedProblem
from evolve.records import Precision

_KERNELBENCH_TRIALS = 5
_CASES_IN_CACHE = 48


@dataclass(frozen=True)
class Case:
    label: str
    model: nn.Module  # holds the weights
    inputs: list[Any]
    expected: dict[str, Expected]  # the outputs, and any input that the reference overwrites


@dataclass(frozen=True)
class _Recipe:
    """Large cases are made again from this, rather than kept."""

    family: Family
    seed: int
    model: nn.Module


class _OutOfDomain(Exception):
    pass


class Reference:
    def __init__(self, problem: LoadedProblem, index: int, setting: Precision, cache_bytes: int) -> None:
        self.index = index
        self.shape = problem.shapes[index]
        self.notes: list[str] = []
        self.eager_us: float | None = None
        self._problem = problem
        self._precision = setting
        self._rng = random.Random()  # unseeded, so that no kernel can be written for these values
        self._cache: dict[_Recipe, Case] = {}
        self._largest_kept = cache_bytes // _CASES_IN_CACHE
        self._doubles: dict[nn.Module, nn.Module | None] = {}
        self._nan_is_usual = True
        self._timed: list[_Recipe] = []

        self.model = problem.build(problem.model_class, self.shape)
        self._smoke = _Recipe(OWN, self._rng.getrandbits(63), self.model)
        self._survey(self.smoke())
        self._varied = self.model if setting == "kernelbench" else self._perturbed()
        self._stability = self._choose_families()

    def smoke(self) -> Case:
        return self._case(self._smoke)

    def stability(self) -> Iterator[Case]:
        return map(self._case, self._stability)

    def warm_up(self) -> Case:
        """A case with the same weights as the timed ones, and other values."""
        return self._case(self._stability[0])

    def timed(self, number: int) -> Case:
        while len(self._timed) <= number:
            forms = [OWN] if self._precision == "kernelbench" else families.timing_forms(self._rng)
            self._timed.append(self._first_in_domain(forms) or self._recipe(OWN))
        return self._case(self._timed[number])

    def _survey(self, case: Case) -> None:
        if not case.expected:
            raise UsageError("Model.forward returns nothing to compare")
        again = self._answer(self.model, case.inputs, eager=True)
        if any(one.fault(again[path]) for path, one in case.expected.items()):
            raise UsageError("the reference gives different answers to the same inputs, so none is right")
        self.blank_inputs = trees.map_tensors(lambda tensor: tensor.to("meta"), case.inputs)
        arguments = trees.leaves(case.inputs, "").values()
        results = [one.blank() for one in case.expected.values()]
        self.signature = f"({', '.join(map(_describe, arguments))}) -> {', '.join(map(_describe, results))}"
        moved = [*trees.tensors(case.inputs, "").values(), *weights.named(self.model).values(), *results]
        self.bytes = sum(tensor.nbytes for tensor in moved)
        self._nan_is_usual = any(one.truth.isnan().any() for one in case.expected.values())

    def _perturbed(self) -> nn.Module:
        """Default weights hide mistakes: a LayerNorm starts with ones and zeros."""
        if not weights.learned(self.model):
            return self.model
        model = copy.deepcopy(self.model)
        generator = self._generator(self._rng.getrandbits(63))
        for tensor in filter(torch.is_floating_point, weights.learned(model).values()):
            noise = torch.empty_like(tensor).normal_(generator=generator)
            tensor.copy_(tensor * (noise / 4).exp() if tensor.any() else noise / 10)
        return model

    def _choose_families(self) -> list[_Recipe]:
        if self._precision == "kernelbench":
            return [self._recipe(OWN) for _ in range(_KERNELBENCH_TRIALS - 1)]
        if (own := self._first_in_domain([OWN])) is None:
            self.notes.append("weights are not perturbed, for the reference fails with others")
            self._varied = self.model
        recipes = [own or self._recipe(OWN)]
        floats = filter(torch.is_floating_point, trees.tensors(self.blank_inputs, "").values())
        eps = max((torch.finfo(tensor.dtype).eps for tensor in floats), default=None)
        if eps is None:
            return [*recipes, self._recipe(OWN)]
        for forms, full in zip(
            [[SIGNED], *families.stresses(eps)], [[SIGNED], *families.stresses(0)], strict=True
        ):
            if (recipe := self._first_in_domain(forms)) is None:
                self.notes.append(f"skipped {full[0].label}: outside the reference's domain")
                continue
            if recipe.family.label != full[0].label:
                self.notes.append(f"softened {full[0].label} to {recipe.family.label}")
            recipes.append(recipe)
        return recipes

    def _recipe(self, family: Family) -> _Recipe:
        return _Recipe(family, self._rng.getrandbits(63), self._varied)

    def _first_in_domain(self, forms: list[Family]) -> _Recipe | None:
        for recipe in map(self._recipe, forms):
            try:
                self._case(recipe, screen=True)
            except torch.OutOfMemoryError:
                raise
            except (_OutOfDomain, RuntimeError, ValueError, AssertionError):
                continue
            return recipe
        return None

    def _case(self, recipe: _Recipe, *, screen: bool = False) -> Case:
        if recipe in self._cache:
            return self._cache[recipe]
        generator = self._generator(recipe.seed + 1)
        own = self._problem.inputs(self.shape, recipe.seed)
        inputs = trees.map_tensors(lambda tensor: recipe.family.apply(tensor, generator), own)
        if screen and _count_infinite(inputs) > _count_infinite(own):
            raise _OutOfDomain
        del own
        eager = self._answer(recipe.model, inputs, eager=True)
        truth = self._truth(recipe.model, inputs, eager)
        if screen and not all(self._in_domain(truth[path], eager[path]) for path in eager):
            raise _OutOfDomain
        nudged = {}
        if recipe.family.stress:
            moved = trees.map_tensors(lambda tensor: families.nudge(tensor, generator), inputs)
            nudged = self._truth(recipe.model, moved, eager)
        expected = {
            path: Expected.of(truth[path], eager[path], nudged.get(path), self._precision) for path in eager
        }
        case = Case(self._label(recipe), recipe.model, inputs, expected)
        held = [*trees.tensors(inputs, "").values(), *(one.truth for one in expected.values())]
        if sum(tensor.nbytes for tensor in held) <= self._largest_kept:
            self._cache[recipe] = case
        return case

    def _label(self, recipe: _Recipe) -> str:
        perturbed = "" if recipe.model is self.model else ", with perturbed weights"
        shape = f", at {self.shape.label}" if len(self._problem.shapes) > 1 else ""
        return recipe.family.label + perturbed + shape

    def _in_domain(self, truth: torch.Tensor, eager: torch.Tensor) -> bool:
        if is_finite(truth) and is_finite(eager):
            return True
        return torch.equal(truth.isfinite(), eager.isfinite()) and (
            self._nan_is_usual or not eager.isnan().any()
        )

    def _answer(self, model: nn.Module, inputs: list[Any], *, eager: bool) -> dict[str, torch.Tensor]:
        """The outputs and the inputs; from eager, only those inputs that it overwrote."""
        device = self._problem.device
        given = trees.map_tensors(torch.clone if eager else _to_double, inputs)
        result = precision.run_eager(model, given, self._precision, device) if eager else model(*given)
        before, after = trees.tensors(inputs, "input"), trees.tensors(given, "input")
        if eager:
            after = {path: one for path, one in after.items() if not _identical(one, before[path])}
        return trees.outputs(result, device) | after

    def _truth(
        self, model: nn.Module, inputs: list[Any], eager: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        if self._precision == "kernelbench" or (model in self._doubles and self._doubles[model] is None):
            return eager
        try:
            if (double := self._doubles.get(model)) is None:
                double = self._doubles[model] = copy.deepcopy(model)
                weights.convert(double, self._problem.device, torch.float64)
            truth = self._answer(double, inputs, eager=False)
        except (RuntimeError, TypeError) as error:
            self._doubles[model] = None
            why = "no room for" if isinstance(error, torch.OutOfMemoryError) else "no"
            if (
                note := f"the reference has {why} float64 form, so eager stands in as the truth"
            ) not in self.notes:
                self.notes.append(note)
            return eager
        return {path: truth[path] if truth[path].shape == one.shape else one for path, one in eager.items()}

    def _generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self._problem.device).manual_seed(seed)


def _to_double(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(raw_bytes(a.contiguous()), raw_bytes(b.contiguous()))


def _count_infinite(inputs: list[Any]) -> int:
    return sum(int(tensor.isinf().count_nonzero()) for tensor in trees.tensors(inputs, "").values())


def _describe(value: object) -> str:
    return trees.describe(value) if isinstance(value, torch.Tensor) else repr(value)
