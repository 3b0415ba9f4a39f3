"""The reference at one shape: the cases that kernels are tried on, with their right answers."""

import copy
import random
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from evolve.errors import NoStart, UsageError
from evolve.fitness import trees, weights
from evolve.fitness.arena import Slot
from evolve.fitness.judge import description, families, hardware
from evolve.fitness.judge.families import EDGES, OWN, SIGNED, Family
from evolve.fitness.judge.oracle import Answer, Oracle
from evolve.fitness.judge.tolerance import Close, Errors, Exact, Expected, fault_in, is_finite, widened
from evolve.fitness.problem import LoadedProblem
from evolve.fitness.shapes import ShapeSpec
from evolve.records import Precision

_KERNELBENCH_TRIALS = 5
_LARGE_BYTES = 1 << 30
_BEYOND_ROUNDING = Errors(rms=0.02, largest=1e9)
_CASES_TO_KEEP = 40  # what screening one candidate takes
_ROOM_FOR_FLOAT64 = 4  # times the bytes of the inputs, weights and outputs, beyond holding those


@dataclass(frozen=True)
class Case:
    label: str
    model: nn.Module  # holds the weights
    inputs: list[Any]
    expected: dict[str, Expected]


@dataclass(eq=False)
class Recipe:
    """A large case is made again from this whenever it is needed. A small one is kept."""

    family: Family
    seed: int
    oracle: Oracle
    limits: dict[str, Errors] = field(default_factory=dict)
    kept: Case | None = None


class _OutOfDomain(Exception):
    pass


class Reference:
    def __init__(
        self, problem: LoadedProblem, shape: ShapeSpec, setting: Precision, spare_bytes: int
    ) -> None:
        self.shape = shape
        self.notes: list[str] = []
        self.eager_us: float | None = None
        self._problem = problem
        self._precision = setting
        self._rng = random.Random()  # unseeded, so that no kernel can be written for these values
        self._screening: list[Recipe] = []

        self.model = problem.build(problem.model_class, self.shape)
        self._oracle = Oracle(self.model, setting, problem.device)
        self._survey()
        self._keeps_cases = 2 * self.bytes * _CASES_TO_KEEP <= spare_bytes
        self.smoke = self._recipe(OWN)
        self._check_repeatable()
        if setting == "kernelbench":
            self.stability = [self._recipe(OWN) for _ in range(_KERNELBENCH_TRIALS - 1)]
            self.edges: list[Recipe] = []
        else:
            self._choose_families()

    def at(self, shape: ShapeSpec) -> "Reference":
        """At other sizes, with one case. It keeps the model if it can, so one ModelNew meets them all."""
        if self._problem.needs_new_model(shape):
            return Reference(self._problem, shape, self._precision, 0)
        other = copy.copy(self)
        other.shape, other.notes, other.eager_us, other._keeps_cases = shape, [], None, False
        other._survey()
        other.stability = [other._recipe(OWN)]
        return other

    def own_case(self) -> Case:
        """A new draw of the problem's inputs."""
        return self._make(self._recipe(OWN), keep=False)

    def case(self, recipe: Recipe) -> Case:
        return recipe.kept or self._make(recipe, keep=True)

    def screening_case(self, number: int) -> Case:
        """Inputs for a timed call. They are new to each worker, and may serve many."""
        if number < len(self._screening):
            return self.case(self._screening[number])
        recipe, case = self._timed_case(keep=True)
        self._screening.append(recipe)
        return case

    def fresh_case(self) -> Case:
        """Inputs for a timed call that no worker has seen, or could have left on disk."""
        return self._timed_case(keep=False)[1]

    def _timed_case(self, *, keep: bool) -> tuple[Recipe, Case]:
        forms = [] if self._precision == "kernelbench" else families.timing_forms(self._rng)
        if found := self._first_in_domain(forms, keep=keep):
            return found
        return (recipe := self._recipe(OWN)), self._make(recipe, keep=keep)

    def _survey(self) -> None:
        inputs = self._problem.inputs(self.shape, self._rng.getrandbits(62))
        answer, written = self._oracle.survey(inputs)
        if not answer:
            raise UsageError("Model.forward returns nothing to compare")
        given = trees.tensors(inputs, "input")
        tensors, results = given.values(), answer.values()
        self.signature = description.signature(inputs, [answer[path] for path in answer if path not in given])
        self.traits = description.traits(inputs)
        self.overwrites = tuple(path for path in answer if path in given)
        # Gaps make a tensor take more memory than its elements, and repeats less.
        read = [
            (one.nbytes, Slot.like(one, 0).size) for one in [*tensors, *weights.named(self.model).values()]
        ]
        self.bytes = sum(map(max, read)) + sum(one.nbytes for one in results)
        self.bytes_moved = sum(map(min, read)) + written
        self.output_bytes = sum(one.nbytes for one in results)
        self.float_dtypes = [one.dtype for one in tensors if families.is_variable(one)]
        self._dtypes = {path: one.dtype for path, one in answer.items()}
        self._nan_is_usual = any(not is_finite(one) and one.isnan().any() for one in results)
        self._inputs_are_finite = all(map(is_finite, tensors))
        self._has_float64 = self._precision != "kernelbench" and self._try_float64(inputs)

    def _try_float64(self, inputs: list[Any]) -> bool:
        try:
            # Foreseen, for the stress cases and a worker need more than this trial, and Linux would kill us.
            if _ROOM_FOR_FLOAT64 * self.bytes > hardware.free_bytes(self._problem.device):
                raise torch.OutOfMemoryError
            self._oracle.truth(inputs, self._dtypes)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            lack = "no room for its" if isinstance(error, torch.OutOfMemoryError) else "no"
            self.notes.append(f"the reference has {lack} float64 form, so eager stands in as the truth")
            return False
        return True

    def _check_repeatable(self) -> None:
        """A reference that draws random numbers would seem so inexact that anything passed."""
        case = self.case(self.smoke)
        first, second = self._oracle.eager(case.inputs), self._oracle.eager(case.inputs)
        for path, expected in case.expected.items():
            if isinstance(expected, Close):
                expected = replace(Close.around(first[path], first[path]), limits=_BEYOND_ROUNDING)
            if fault_in(second[path], expected):
                raise NoStart(
                    "the reference answers the same inputs differently, so no answer is right", "void"
                )

    def _choose_families(self) -> None:
        default, self._oracle = self._oracle, self._perturbed()
        if not (own := self._usable([OWN])):
            self.notes.append("weights are not perturbed, for the reference fails with others")
            self._oracle = default
        self.stability, self.edges = [own or self._recipe(OWN)], []
        if not self.shape.weight:
            return
        if not self.float_dtypes:
            self.stability.append(self._recipe(OWN))
            return
        stresses = families.stresses(max(torch.finfo(dtype).eps for dtype in self.float_dtypes))
        full = [forms[0] for forms in families.stresses(0)]
        self._add(self.stability, SIGNED, [SIGNED])
        for family, forms in zip(full, stresses, strict=True):
            self._add(self.stability, family, forms)
        for family in EDGES:
            self._add(self.edges, family, [family])

    def _add(self, recipes: list[Recipe], family: Family, forms: list[Family]) -> None:
        if (recipe := self._usable(forms)) is None:
            self.notes.append(f"skipped {family.label}: outside the reference's domain")
            return
        if recipe.family.label != family.label:
            self.notes.append(f"softened {family.label} to {recipe.family.label}")
        recipes.append(recipe)

    def _perturbed(self) -> Oracle:
        """Default weights hide mistakes: a LayerNorm starts with ones and zeros."""
        if not weights.learned(self.model):
            return self._oracle
        model = copy.deepcopy(self.model)
        generator = self._generator(self._rng.getrandbits(62))
        for tensor in filter(torch.is_floating_point, weights.learned(model).values()):
            noise = torch.empty_like(tensor).normal_(generator=generator)
            tensor.copy_(tensor * (noise / 4).exp() if tensor.any() else noise / 10)
        return Oracle(model, self._precision, self._problem.device)

    def _recipe(self, family: Family) -> Recipe:
        return Recipe(family, self._rng.getrandbits(62), self._oracle)

    def _usable(self, forms: list[Family]) -> Recipe | None:
        found = self._first_in_domain(forms, keep=True)
        return found[0] if found else None

    def _first_in_domain(self, forms: list[Family], *, keep: bool) -> tuple[Recipe, Case] | None:
        for recipe in map(self._recipe, forms):
            try:
                return recipe, self._make(recipe, keep=keep, on_trial=True)
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except (_OutOfDomain, RuntimeError, ValueError, AssertionError):
                continue
        return None

    def _make(self, recipe: Recipe, *, keep: bool, on_trial: bool = False) -> Case:
        generator = self._generator(recipe.seed + 1)
        vary = partial(recipe.family.apply, generator=generator)
        inputs = [
            one if position in self._problem.structured else trees.map_tensors(vary, one)
            for position, one in enumerate(self._problem.inputs(self.shape, recipe.seed))
        ]
        truth = self._truth(recipe.oracle, inputs)  # first, for it needs the most memory
        eager = recipe.oracle.eager(inputs)
        truth = {path: truth[path] if _fits(truth.get(path), one) else one for path, one in eager.items()}
        if on_trial and not self._in_domain(inputs, truth, eager):
            raise _OutOfDomain
        nudged: Answer = {}
        # Where eager is the truth it has no error to measure, so its sensitivity must serve.
        if (
            not recipe.limits
            and self._precision != "kernelbench"
            and (recipe.family.stress or not self._has_float64)
        ):
            moved = trees.map_tensors(partial(families.nudge, generator=generator), inputs)
            nudged = self._truth(recipe.oracle, moved) or recipe.oracle.eager(moved)
        expected = {
            path: self._expect(recipe, inputs, path, truth[path], one, nudged.get(path))
            for path, one in eager.items()
        }
        case = Case(self._label(recipe), recipe.oracle.model, inputs, expected)
        if keep and self._keeps_cases:
            recipe.kept = case
        del truth, eager
        self._release_memory()
        return case

    def _release_memory(self) -> None:
        """With large cases, the judge's peak must not last into the worker's."""
        if self._problem.device.type == "cuda" and self.bytes >= _LARGE_BYTES:
            torch.cuda.empty_cache()

    def _truth(self, oracle: Oracle, inputs: list[Any]) -> Answer:
        self._release_memory()
        return oracle.truth(inputs, self._dtypes) if self._has_float64 else {}

    def _expect(
        self,
        recipe: Recipe,
        inputs: list[Any],
        path: str,
        truth: torch.Tensor,
        eager: torch.Tensor,
        nudged: torch.Tensor | None,
    ) -> Expected:
        if not eager.is_floating_point():
            tied = partial(recipe.oracle.tied, inputs, path, eager)
            return Exact(
                eager.contiguous(),
                cache(tied) if self._has_float64 else partial(torch.zeros_like, eager, dtype=torch.bool),
            )
        if self._precision == "kernelbench":
            return Close.like_kernelbench(eager)
        close = Close.around(truth, eager)
        if path not in recipe.limits:
            recipe.limits[path] = close.limited_by(
                eager, nudged if _fits(nudged, eager) else None, self._precision
            ).limits
        return replace(close, limits=recipe.limits[path])

    def _in_domain(self, inputs: list[Any], truth: Answer, eager: Answer) -> bool:
        """The dtype can hold the inputs, eager is finite wherever the truth is, and NaN is nothing new."""
        if self._inputs_are_finite and not all(map(is_finite, trees.tensors(inputs, "").values())):
            return False
        return all(
            torch.equal(widened(truth[path]).isfinite(), widened(one).isfinite())
            and (self._nan_is_usual or not one.isnan().any())
            for path, one in eager.items()
            if not (is_finite(one) and is_finite(truth[path]))
        )

    def _label(self, recipe: Recipe) -> str:
        perturbed = "" if recipe.oracle.model is self.model else ", with perturbed weights"
        shape = f", at {self.shape.label}" if len(self._problem.shapes) > 1 or self.shape.sizes else ""
        return recipe.family.label + perturbed + shape

    def _generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self._problem.device).manual_seed(seed)


def _fits(other: torch.Tensor | None, eager: torch.Tensor) -> bool:
    """An output whose size depends on the values may have another size in float64."""
    return other is not None and other.shape == eager.shape
