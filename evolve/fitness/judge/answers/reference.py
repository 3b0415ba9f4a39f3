"""Chooses the cases that kernels are tried on at one shape."""

import copy
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from evolve.core.errors import ProblemUnusable, UsageError, suggest
from evolve.core.records import Precision
from evolve.fitness.judge.answers.cases import LARGE_BYTES, CaseMaker, JudgeCase, OutOfDomain
from evolve.fitness.judge.answers.fixed_inputs import paths_at
from evolve.fitness.judge.answers.oracle import Oracle
from evolve.fitness.judge.answers.recipes import CaseRecipe
from evolve.fitness.judge.inputs import catalog, description, distributions, input_roles
from evolve.fitness.judge.inputs.distributions import (
    PROBLEM_INPUTS,
    TIMED_SCALES,
    Change,
    InputDistribution,
    Variants,
)
from evolve.fitness.judge.inputs.input_roles import InputRoles
from evolve.fitness.judge.inputs.usage import Usage
from evolve.problems.loading import LoadedProblem
from evolve.problems.samples import SampledCall
from evolve.problems.shapes import ShapeSpec
from evolve.tensors import trees, weights
from evolve.tensors.tolerance import Close, Errors, fault_in

_KERNELBENCH_TRIALS = 5
_BEYOND_ROUNDING = Errors(rms=0.02, largest=1e9)
_CASES_TO_KEEP = 40  # what screening one candidate takes
_HARD_CASES_TO_KEEP = 60
_MOST_TIMED_CALLS = 4  # of the recorded ones
_RECORDED = InputDistribution("a recorded call", stress=True, rule="small", renews_fixed=True)


class Reference:
    """The reference at one shape, with the recipes of its `smoke`, `stability` and `edges` cases."""

    _hard_variants: list[Variants] | None  # None until a would-be elite needs them

    def __init__(
        self, problem: LoadedProblem, shape: ShapeSpec, setting: Precision, spare_bytes: int
    ) -> None:
        self._problem = problem
        self._precision = setting
        self._rng = random.Random()  # unseeded, so that no kernel can be written for these values
        self.model = problem.build(problem.model_class, shape)
        self._oracle = Oracle(self.model, setting, problem.device)
        self._fill: Change | None = None
        inputs = self._measure_shape(shape, spare_bytes)
        self.roles = self._maker.roles = self._find_roles(inputs)
        del inputs
        self.smoke = self._recipe(PROBLEM_INPUTS)
        self._check_repeatable()
        self.edges: list[CaseRecipe] = []
        if setting == "kernelbench":
            self.stability = [self._recipe(PROBLEM_INPUTS) for _ in range(_KERNELBENCH_TRIALS - 1)]
        else:
            self._perturb()
            self._choose_distributions()

    def at(self, shape: ShapeSpec, spare_bytes: int = 0) -> "Reference":
        """Return the reference at other sizes, with one case.

        It keeps the model if it can, so that one ModelNew meets all the sizes.
        """
        if self._problem.needs_new_model(shape):
            return Reference(self._problem, shape, self._precision, spare_bytes)
        other = copy.copy(self)
        other._measure_shape(shape, spare_bytes)
        other._maker.roles = self.roles
        other._maker.fixed.share_with(self._maker.fixed)
        other.stability, other.edges = [other._recipe(PROBLEM_INPUTS)], []
        return other

    def case(self, recipe: CaseRecipe) -> JudgeCase:
        """Return a recipe's case, from the cache if there is room for one."""
        return recipe.kept or self._make(recipe, keep=self._keeps_cases)

    def another_case(self, distribution: InputDistribution) -> JudgeCase | None:
        """Return a new draw from a distribution, unless that is outside the reference's domain."""
        found = self._first_in_domain([distribution], keep=False)
        return found[1] if found else None

    def hard_cases(self) -> Iterator[JudgeCase]:
        """Yield the further cases that a would-be elite must get right. Each is made only when it is due."""
        if self._precision == "kernelbench":
            return
        if self._hard_variants is None:
            self._hard_variants = self._find_hard_variants()
        for number in range(len(self._hard_variants)):
            if case := self._hard_case(number, self._hard_variants[number]):
                yield case
            del case  # before the next is made, because one may take gigabytes

    def recorded_recipe(self, call: SampledCall) -> CaseRecipe | None:
        """Return the recipe of a recorded call at this shape, unless the reference fails on it."""
        found = self._first_in_domain([_RECORDED], keep=self._keeps_cases, call=call)
        if found and len(self.timed_calls) < _MOST_TIMED_CALLS:
            self.timed_calls.append(call)
        return found[0] if found else None

    @property
    def timed_groups(self) -> list[float | SampledCall]:
        """Return the kinds of timed call: each is a scale of the drawn inputs, or a recorded call."""
        is_varied = self._precision != "kernelbench" and self.roles.continuous
        return [*(TIMED_SCALES if is_varied else [1.0] * len(TIMED_SCALES)), *self.timed_calls]

    @property
    def fixed_inputs(self) -> dict[str, torch.Tensor]:
        """The values that the fixed inputs have in every case but the hard and the recorded ones."""
        return self._maker.fixed.values

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype that a kernel could do the reference's matmuls in. int8 stands for any of 8 bits."""
        if self.roles.has_8_bit_matmul:
            return torch.int8
        data = (dtype for path, dtype in self._float_dtypes.items() if path not in self.roles.scales)
        return next(data, torch.float32)

    def screening_case(self, number: int) -> JudgeCase:
        """Return a cached case for a timed call. It is new to each worker, and may serve many."""
        if number in self._screening:
            return self.case(self._screening[number])
        self._screening[number], case = self._timed_case(number, keep=self._keeps_cases)
        return case

    def fresh_case(self, number: int) -> JudgeCase:
        """Return a case for a timed call that no worker has seen, or could have left on disk."""
        return self._timed_case(number, keep=False)[1]

    def _hard_case(self, number: int, variants: Variants) -> JudgeCase | None:
        try:
            if number in self._hard:
                return (
                    (recipe.kept or self._make(recipe, keep=False))
                    if (recipe := self._hard[number])
                    else None
                )
            found = self._first_in_domain(variants, keep=self._keeps_hard_cases)
        except torch.OutOfMemoryError:
            if self.bytes < LARGE_BYTES:
                raise
            self.notes.append(f"skipped {variants[0].label}: the device has no room for it")
            return None
        self._hard[number] = found[0] if found else None
        return found[1] if found else None

    def _timed_case(self, number: int, *, keep: bool) -> tuple[CaseRecipe, JudgeCase]:
        group, paths = self.timed_groups[number % len(self.timed_groups)], self.roles.continuous
        call = group if isinstance(group, SampledCall) else None
        if isinstance(group, SampledCall):
            variants = distributions.recorded_variants(paths, self._rng)
        else:
            variants = distributions.timed_variants(paths, group, self._rng) if paths else []
        if found := self._first_in_domain(variants, keep=keep, call=call):
            return found
        return (recipe := self._recipe(PROBLEM_INPUTS, call)), self._make(recipe, keep=keep)

    def _measure_shape(self, shape: ShapeSpec, spare_bytes: int) -> list[Any]:
        """Learn the sizes of a call at this shape, and return the inputs that served for it."""
        inputs = self._problem.inputs(shape, self._rng.getrandbits(62))
        maker = self._maker = CaseMaker(self._problem, shape, self._precision, self._oracle, inputs)
        self.shape, self.notes, self.overwrites = shape, maker.notes, maker.overwrites
        self.bytes, self.bytes_moved, self.output_bytes = maker.bytes, maker.bytes_moved, maker.output_bytes
        self.signature = description.signature(inputs, maker.outputs)
        self.traits = description.traits(inputs)
        tensors = trees.tensors(inputs, "input")
        self._float_dtypes = {
            path: tensor.dtype for path, tensor in tensors.items() if distributions.is_variable(tensor)
        }
        self.eager_us: float | None = None
        self.timed_calls: list[SampledCall] = []
        self._keeps_cases = 2 * self.bytes * _CASES_TO_KEEP <= spare_bytes
        self._keeps_hard_cases = 3 * self.bytes * (_CASES_TO_KEEP + _HARD_CASES_TO_KEEP) <= spare_bytes
        self._screening: dict[int, CaseRecipe] = {}
        self._hard_variants = None
        self._hard: dict[int, CaseRecipe | None] = {}  # for each of those that has been tried
        return inputs

    def _find_roles(self, inputs: list[Any]) -> InputRoles:
        if self._precision == "kernelbench":
            return InputRoles(Usage(), assumptions=["the inputs have values like those of get_inputs"])
        other = self._problem.inputs(self.shape, self._rng.getrandbits(62))
        sample, other_sample = trees.tensors(inputs, "input"), trees.tensors(other, "input")
        declared = self._declared(inputs)
        roles = input_roles.find_roles(sample, other_sample, declared, partial(self._oracle.usage, inputs))
        quantisation = self._oracle.quantisation(inputs, roles.masks)
        input_roles.add_weights(roles, weights.learned(self.model), declared)
        input_roles.add_scales(roles, quantisation)
        input_roles.add_fixed(roles, self.fixed_inputs)
        return roles

    def _declared(self, inputs: list[Any]) -> dict[str, str]:
        """Return what the problem promises of each input or weight, by its path or name."""
        declared: dict[str, str] = {}
        learned = weights.learned(self.model)
        for key, promise in self._problem.declarations.items():
            if isinstance(key, int):
                declared |= dict.fromkeys(paths_at(inputs, [key]), promise)
            elif key in learned:
                declared[key] = promise
            else:
                advice = f"; {suggest(key, learned)}" if learned else ""
                raise UsageError(f"get_structured_inputs names '{key}', which is no weight of Model{advice}")
        return declared

    def _check_repeatable(self) -> None:
        """Refuse a reference that draws random numbers. It would seem so inexact that anything passed."""
        case = self.case(self.smoke)
        first, second = self._oracle.eager(case.inputs).answer, self._oracle.eager(case.inputs).answer
        for path, expected in case.expected.items():
            if isinstance(expected, Close):
                expected = replace(Close.from_truth(first[path], first[path]), limits=_BEYOND_ROUNDING)
            if fault_in(second[path], expected):
                raise ProblemUnusable(
                    "the reference answers the same inputs differently, so no answer is right", "void"
                )

    def _perturb(self) -> None:
        """Replace default weights and placeholders, which hide mistakes: a LayerNorm has ones and zeros."""
        default, learned = self._oracle, self._float_weights()
        generator = torch.Generator(self._problem.device).manual_seed(self._rng.getrandbits(62))

        def perturbed(tensor: torch.Tensor) -> torch.Tensor:
            noise = distributions.normal(tensor, generator)
            return tensor * (noise / 4).exp() if tensor.any() else noise / 10

        self._oracle = default.with_weights({name: perturbed(tensor) for name, tensor in learned.items()})
        if not (own := self._usable([PROBLEM_INPUTS])):
            self.notes.append("weights are not perturbed, because the reference fails with others")
            self._oracle = default
        self.stability = [own or self._recipe(PROBLEM_INPUTS)]
        if placeholders := self.roles.placeholders:
            for signed in (True, False):
                self._fill = distributions.perturbation(placeholders, signed=signed)
                if filled := self._usable([PROBLEM_INPUTS]):
                    self.stability = [filled]
                    return
            self._fill = None
            self.notes.append(
                f"{', '.join(placeholders)} stay as they are, because the reference fails otherwise"
            )
            self.roles.continuous = [path for path in self.roles.continuous if path not in placeholders]
            self.roles.assumptions += [f"{path} is always as get_inputs gives it" for path in placeholders]
            self.roles.placeholders = []

    def _choose_distributions(self) -> None:
        """Fill `stability` and `edges` with the strongest variants that are in the reference's domain."""
        if not self.shape.weight:
            return
        if not self.roles.continuous:
            self.stability.append(self._recipe(PROBLEM_INPUTS))
            return
        stability = catalog.stability([], 0)
        strongest = [variants[0] for variants in stability + catalog.edges([])]
        for number, (distribution, variants) in enumerate(
            zip(strongest, self._stability_and_edges(), strict=True)
        ):
            if (recipe := self._usable(variants)) is None:
                self.notes.append(f"skipped {distribution.label}: outside the reference's domain")
                continue
            if recipe.distribution.label != distribution.label:
                self.notes.append(f"softened {distribution.label} to {recipe.distribution.label}")
            (self.stability if number < len(stability) else self.edges).append(recipe)

    def _stability_and_edges(self) -> list[Variants]:
        """Return those stages' distributions. Their last variants spare placeholders, such as a variance."""
        eps = max(torch.finfo(dtype).eps for dtype in self._float_dtypes.values())
        every = self.roles.continuous
        drawn = [path for path in every if path not in self.roles.placeholders]
        groups = [every, drawn] if drawn and drawn != every else [every]
        by_group = (catalog.stability(paths, eps) + catalog.edges(paths) for paths in groups)
        return [
            [distribution for variants in options for distribution in variants]
            for options in zip(*by_group, strict=True)
        ]

    def _find_hard_variants(self) -> list[Variants]:
        tensors = trees.tensors(self._problem.inputs(self.shape, self._rng.getrandbits(62)), "input")
        tensors |= weights.learned(self.model)
        roles = self.roles.within(tensors)
        return [
            *(self._stability_and_edges() if roles.continuous and not self.shape.weight else []),
            *catalog.hard(roles, tensors),
            *([catalog.other_fixed_inputs(roles.fixed_placeholders)] if self.fixed_inputs else []),
        ]

    def _float_weights(self) -> dict[str, torch.Tensor]:
        return {
            name: weight
            for name, weight in weights.learned(self.model).items()
            if distributions.is_variable(weight) and name in self.roles.weights
        }

    def _recipe(self, distribution: InputDistribution, call: SampledCall | None = None) -> CaseRecipe:
        is_perturbed = self._oracle.model is not self.model
        return CaseRecipe(
            distribution, self._rng.getrandbits(62), self._oracle, is_perturbed, self._fill, call
        )

    def _usable(self, variants: Variants) -> CaseRecipe | None:
        found = self._first_in_domain(variants, keep=self._keeps_cases)
        return found[0] if found else None

    def _first_in_domain(
        self, variants: Variants, *, keep: bool, call: SampledCall | None = None
    ) -> tuple[CaseRecipe, JudgeCase] | None:
        """Return the recipe and case of the first variant that the reference has a sensible answer to."""
        for recipe in (self._recipe(distribution, call) for distribution in variants):
            try:
                return recipe, self._make(recipe, keep=keep, check_domain=True)
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except (OutOfDomain, RuntimeError, ValueError, AssertionError, LookupError, ArithmeticError):
                continue
        return None

    def _make(self, recipe: CaseRecipe, *, keep: bool, check_domain: bool = False) -> JudgeCase:
        case = self._maker.make(recipe, check_domain=check_domain)
        recipe.kept = case if keep else None
        return case
