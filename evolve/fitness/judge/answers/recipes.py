"""Describes how a case is made, and draws its inputs."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from evolve.fitness.judge.answers.fixed_inputs import FixedInputs
from evolve.fitness.judge.answers.oracle import Oracle
from evolve.fitness.judge.inputs.distributions import Change, InputDistribution, Tensors
from evolve.problems.loading import LoadedProblem
from evolve.problems.samples import SampledCall
from evolve.problems.shapes import ShapeSpec
from evolve.tensors import trees, weights
from evolve.tensors.strides import laid_out_like
from evolve.tensors.tolerance import (
    Errors,
)

if TYPE_CHECKING:
    from evolve.fitness.judge.answers.cases import JudgeCase


@dataclass(eq=False)
class CaseRecipe:
    """How to make a case. A large case is made again whenever it is needed, and a small one is kept."""

    distribution: InputDistribution
    seed: int
    oracle: Oracle
    is_perturbed: bool  # its weights are not the constructor's
    fill: Change | None = None  # gives values to the inputs that the sample has as ones or zeros
    call: SampledCall | None = None  # whose values take the place of drawn ones
    limits: dict[str, tuple[Errors, Errors | None]] = field(default_factory=dict)  # of all, and of the small
    kept: "JudgeCase | None" = None


class InputDraw:
    """One draw of a problem's inputs, with the weights, before a distribution changes them."""

    def __init__(
        self, problem: LoadedProblem, shape: ShapeSpec, recipe: CaseRecipe, fixed: FixedInputs
    ) -> None:
        self._recipe = recipe
        self._generator = torch.Generator(problem.device)
        self._inputs = problem.inputs(shape, recipe.seed, recipe.call)
        if not recipe.distribution.renews_fixed:
            self._inputs = fixed.put_into(self._inputs)
        self._weights = weights.learned(recipe.oracle.model)
        self.tensors = trees.tensors(self._inputs, "input") | self._weights
        if recipe.fill and not recipe.call:
            self._inputs = self.with_replaced(
                recipe.fill(self.tensors, self._generator.manual_seed(recipe.seed + 1))
            )[1]
            self.tensors |= trees.tensors(self._inputs, "input")

    def changed_by(self, change: Change | None) -> Tensors:
        """Return the tensors that a change replaces. Every change gets the same random numbers."""
        return change(self.tensors, self._generator.manual_seed(self._recipe.seed + 2)) if change else {}

    def with_replaced(self, changed: Tensors) -> tuple[Oracle, list[Any]]:
        """Return the reference and its inputs, with these tensors replaced."""
        paths = iter(trees.tensors(self._inputs, "input"))
        inputs = trees.map_tensors(
            lambda old: laid_out_like(old, changed.get(next(paths), old)), self._inputs
        )
        new_weights = {name: tensor for name, tensor in changed.items() if name in self._weights}
        return self._recipe.oracle.with_weights(new_weights), inputs
