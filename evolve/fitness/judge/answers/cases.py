"""Makes the cases that kernels are tried on: inputs at one shape, with their right answers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from evolve.core.errors import ProblemUnusable, UsageError
from evolve.core.records import Precision
from evolve.fitness.judge import hardware
from evolve.fitness.judge.answers.choices import BreakTies, Choice, FollowChoices, RecordChoices
from evolve.fitness.judge.answers.fixed_inputs import FixedInputs
from evolve.fitness.judge.answers.oracle import EagerRun, Mode, Oracle
from evolve.fitness.judge.answers.recipes import CaseRecipe, InputDraw
from evolve.fitness.judge.answers.roundings import OtherWayAtTies, further_from
from evolve.fitness.judge.answers.small_outputs import small_scales
from evolve.fitness.judge.answers.ties import Ties
from evolve.fitness.judge.inputs import distributions
from evolve.fitness.judge.inputs.distributions import InputDistribution, Tensors
from evolve.fitness.judge.inputs.input_roles import InputRoles
from evolve.fitness.judge.inputs.usage import BoundsChecked, Usage
from evolve.problems.loading import LoadedProblem
from evolve.problems.shapes import ShapeSpec
from evolve.tensors import trees, weights
from evolve.tensors.output_layout import OutputLayout
from evolve.tensors.seeding import generator_states
from evolve.tensors.strides import Slot
from evolve.tensors.tolerance import (
    Answer,
    Close,
    Exact,
    Expected,
    KeepsNaN,
    ToleranceResult,
    Unbiased,
    first_fault,
    is_finite,
    rms,
    widened,
)

LARGE_BYTES = 1 << 30
_ROOM_FOR_FLOAT64 = 4  # times the bytes of the inputs, weights and outputs, beyond holding those
_ROUNDINGS = 12
_TIE_BREAKS_FOR_NAN = 10
_BELOW_FLOAT64 = 1e-9  # of the usual outputs; a millionth of that is about float64's rounding


@dataclass(frozen=True)
class JudgeCase:
    """The inputs and weights of one call, with the outputs that are expected of it."""

    label: str
    distribution: InputDistribution
    model: nn.Module  # holds the weights
    inputs: list[Any]
    expected: dict[str, Expected]
    layouts: dict[str, OutputLayout]  # of eager's outputs; none under KernelBench's rule
    ties: Ties | None
    is_recorded: bool  # it holds a user's real values
    is_private: bool  # no message may show its values or its sizes
    fixed: Tensors  # the inputs that a ModelNew may expect to stay as they are

    def check(self, outputs: Answer) -> tuple[str, ToleranceResult]:
        """Return the path of the first wrong output, with its finding; else the worst use of a limit."""
        path, finding = first_fault(self.expected, outputs)
        if finding.fault and self.ties:
            return first_fault(self.ties.resolve(self.expected, outputs), outputs)
        return path, finding


class OutOfDomain(Exception):
    """The reference has no sensible answer to these inputs."""


class CaseMaker:
    """Makes cases at one shape. It first runs the reference, to learn its outputs and try float64."""

    def __init__(
        self, problem: LoadedProblem, shape: ShapeSpec, setting: Precision, oracle: Oracle, inputs: list[Any]
    ) -> None:
        self.notes: list[str] = []
        self.roles = InputRoles(Usage())  # until they are known
        self._problem = problem
        self._shape = shape
        self._precision = setting
        answer, layouts = oracle.eager(inputs)
        if not answer:
            raise UsageError("Model.forward returns nothing to compare")
        given = trees.tensors(inputs, "input")
        # With no values, but with the strides that the reference gives them.
        self.outputs = [_blank(tensor) for path, tensor in answer.items() if path not in given]
        self.overwrites = tuple(path for path in answer if path in given)
        self.fixed = FixedInputs(problem.fixed, inputs, self.overwrites)
        # Gaps make a tensor take more memory than its elements, and repeats less.
        read = [
            (tensor.nbytes, Slot.like(tensor, 0).size)
            for tensor in [*given.values(), *weights.named(oracle.model).values()]
        ]
        handed_back = [path for path, layout in layouts.items() if given.keys() & layout.shares]
        self.output_bytes = sum(tensor.nbytes for tensor in answer.values())
        self.bytes = sum(map(max, read)) + self.output_bytes
        self.bytes_moved = sum(map(min, read)) + self.output_bytes
        self.bytes_moved -= sum(answer[path].nbytes for path in handed_back)
        self._dtypes = {path: tensor.dtype for path, tensor in answer.items()}
        self._usual_scales = {
            path: rms(widened(tensor)) for path, tensor in answer.items() if tensor.is_floating_point()
        }
        self._nan_is_usual = any(
            not is_finite(output) and widened(output).isnan().any() for output in answer.values()
        )
        self._has_float64 = setting != "kernelbench" and self._try_float64(oracle, inputs)

    def make(self, recipe: CaseRecipe, *, check_domain: bool = False) -> JudgeCase:
        """Return a recipe's case. With `check_domain`, raise OutOfDomain if it has no sensible answer."""
        distribution, draw = recipe.distribution, InputDraw(self._problem, self._shape, recipe, self.fixed)
        changed = draw.changed_by(distribution.change)
        if check_domain:
            self._require_runnable(distribution, draw, changed)
        oracle, inputs = draw.with_replaced(changed)
        controls = [
            self._best_answer(*draw.with_replaced(draw.changed_by(change)))
            for change in distribution.controls
        ]
        del draw, changed
        (eager, layouts), truth, choices = self._run(oracle, inputs)
        if (
            check_domain
            and distribution.rule != "nan"
            and not recipe.call
            and not self._is_in_domain(truth, eager)
        ):
            raise OutOfDomain
        nudged = {} if recipe.limits else self._nudged(recipe, oracle, inputs, choices)
        if self.roles.usage.rounds and not recipe.limits and distribution.rule != "nan":
            flipped = self._best_answer(oracle, inputs, _with_other_roundings(choices))
            nudged = further_from(truth, nudged, flipped)
            del flipped
        attempts = range(_TIE_BREAKS_FOR_NAN if choices and distribution.rule == "nan" else 0)
        at_ties = [self._best_answer(oracle, inputs, BreakTies(choices, attempt, {})) for attempt in attempts]
        expected: dict[str, Expected] = {}
        for path, output in eager.items():
            others = [control[path] for control in controls if _fits(control.get(path), output)]
            others = others if len(others) == len(controls) else []
            if distribution.rule == "nan":
                expected[path] = _keeps_nan([output, truth[path], *(tied[path] for tied in at_ties)], others)
            elif output.is_floating_point():
                close = self._close(recipe, path, truth[path], output, nudged.get(path), others)
                before = trees.tensors(inputs, "input").get(path)
                expected[path] = close if distribution.stress else self._limit_bias(close, output, before)
            else:
                rounded = partial(self._under_roundings, oracle, inputs, choices, path, output)
                expected[path] = Exact(output.contiguous(), cache(rounded) if self._has_float64 else None)
        ties = (
            Ties(choices, partial(self._best_answer, oracle, inputs))
            if choices and distribution.rule != "nan"
            else None
        )
        layouts = {} if self._precision == "kernelbench" else layouts
        is_recorded = bool(recipe.call or self._problem.recorded)
        del truth, eager, nudged, controls, at_ties
        self._release_memory()
        label, is_private = self._label(recipe), is_recorded or bool(self._shape.shown)
        fixed = self.fixed.among(inputs)
        return JudgeCase(
            label, distribution, oracle.model, inputs, expected, layouts, ties, is_recorded, is_private, fixed
        )

    def _try_float64(self, oracle: Oracle, inputs: list[Any]) -> bool:
        """Return whether the reference runs in float64, and make a note if not."""
        try:
            # Checked ahead: stress cases and a worker need more than this run, and Linux would kill us.
            if _ROOM_FOR_FLOAT64 * self.bytes > hardware.free_bytes(self._problem.device):
                raise torch.OutOfMemoryError
            oracle.truth(inputs, self._dtypes)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            lack = "no room for its" if isinstance(error, torch.OutOfMemoryError) else "no"
            self.notes.append(f"the reference has {lack} float64 form, so eager stands in as the truth")
            return False
        return True

    def _require_runnable(self, distribution: InputDistribution, draw: InputDraw, changed: Tensors) -> None:
        """Make the checks that need no float64 run. They also keep a bad index from reaching a GPU."""
        is_guarded = self.roles.usage.asserts and self._problem.device.type == "cuda"

        def eager(tensors: Tensors) -> Answer:
            oracle, inputs = draw.with_replaced(tensors)
            return oracle.eager(inputs, BoundsChecked() if is_guarded else None).answer  # type: ignore[no-untyped-call]

        if distribution.applies:
            if not distribution.applies(changed, eager):
                raise OutOfDomain
            return
        overflows = (is_finite(draw.tensors[path]) and not is_finite(new) for path, new in changed.items())
        if distribution.rule != "nan" and any(overflows):
            raise OutOfDomain
        for tensors in [changed, *map(draw.changed_by, distribution.controls)] if is_guarded else []:
            eager(tensors)

    def _run(self, oracle: Oracle, inputs: list[Any]) -> tuple[EagerRun, Answer, list[Choice]]:
        """Return eager's answer, the truth, and the choices that both made."""
        choices: list[Choice] = []
        # Two samples may agree by chance, and the alternatives of an integer output would admit any sample.
        has_integers = not all(dtype.is_floating_point or dtype.is_complex for dtype in self._dtypes.values())
        random_state = generator_states(self._problem.device) if has_integers else None
        if self.roles.usage.choosing:
            run = oracle.eager(inputs, recorder := RecordChoices(self.roles.usage.choosing))
            truth = self._truth(oracle, inputs, _following(choices := recorder.choices))
        else:
            truth = self._truth(oracle, inputs)  # first, because it needs the most memory
            run = oracle.eager(inputs)
        if random_state and not all(map(torch.equal, random_state, generator_states(self._problem.device))):
            raise ProblemUnusable("the reference draws random numbers, so no answer is right", "void")
        truth = {
            path: truth[path] if _fits(truth.get(path), output) else output
            for path, output in run.answer.items()
        }
        return run, truth, choices

    def _nudged(self, recipe: CaseRecipe, oracle: Oracle, inputs: list[Any], choices: list[Choice]) -> Answer:
        """Return the truth for inputs that are one ulp away, where the limits need it."""
        # Where eager is the truth it has no error to measure, so its sensitivity must serve.
        is_needed = recipe.distribution.stress or not self._has_float64
        if self._precision == "kernelbench" or recipe.distribution.rule == "nan" or not is_needed:
            return {}
        generator = torch.Generator(self._problem.device).manual_seed(recipe.seed + 3)
        moved = self._moved(inputs, partial(distributions.nudge, generator=generator))
        return self._best_answer(oracle, moved, _following(choices))

    def _under_roundings(
        self, oracle: Oracle, inputs: list[Any], choices: list[Choice], path: str, eager: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the elements of an integer output that move with the inputs' rounding, and their values."""
        generator, usual, changes = torch.Generator(self._problem.device), eager.flatten(), []
        # What rounds one way under a sign rounds the other way under its opposite, and 0 moves nothing.
        for seed, sign in [(0, 0), *((seed, sign) for seed in range(_ROUNDINGS) for sign in (1, -1))]:
            jitter = partial(distributions.jitter, generator=generator.manual_seed(seed), sign=sign)
            other = self._truth(oracle, self._moved(inputs, jitter), _following(choices))[path]
            other = other.flatten() if _fits(other, eager) else usual
            changes.append((at := (other != usual).nonzero()[:, 0], other[at].to(usual.dtype)))
        places = torch.cat([at for at, _ in changes]).unique()
        values = usual[places].repeat(len(changes) + 1, 1)
        for row, (at, changed) in zip(values, changes, strict=False):
            row[torch.searchsorted(places, at)] = changed
        return places, values

    def _moved(self, inputs: list[Any], move: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
        """Return the inputs moved within their rounding. A mask that moved would excuse any answer."""
        paths = iter(trees.tensors(inputs, "input"))
        return trees.map_tensors(lambda old: old if next(paths) in self.roles.exact else move(old), inputs)

    def _close(
        self,
        recipe: CaseRecipe,
        path: str,
        truth: torch.Tensor,
        eager: torch.Tensor,
        nudged: torch.Tensor | None,
        controls: list[torch.Tensor],
    ) -> Close:
        """Return the tolerance of one float output. Its limits are measured once for each recipe."""
        if self._precision == "kernelbench":
            return Close.like_kernelbench(eager)
        close, rule = Close.from_truth(truth, eager), recipe.distribution.rule
        if rule == "zero" and close.scale < (usual := self._usual_scales[path]) / 1000:
            close = replace(close, scale=usual)
        elif not close.truth.any():  # float64 may have cancelled to that, as in 1 + tanh(-20)
            close = replace(close, scale=max(close.scale, _BELOW_FLOAT64 * self._usual_scales[path]))
        scales = small_scales(close, list(map(widened, controls))) if rule == "small" else None
        small = None if scales is None else replace(close, scales=scales)
        if path not in recipe.limits:
            limited = partial(Close.limited_by, eager=eager, precision=self._precision)
            nudged = widened(nudged) if nudged is not None and _fits(nudged, eager) else None
            recipe.limits[path] = (
                limited(close, nudged=nudged).limits,
                limited(small, nudged=nudged).limits if small else None,
            )
        limits, small_limits = recipe.limits[path]
        small = replace(small, limits=small_limits) if small and small_limits else None
        return replace(close, limits=limits, small=small)

    def _limit_bias(self, close: Close, eager: torch.Tensor, before: torch.Tensor | None) -> Close:
        """Add a limit on bias if the reference rounds to 8-bit floats. `before` is an overwritten input."""
        if not (eps := self.roles.usage.float8_eps):
            return close
        written = widened(before) != widened(eager) if before is not None and _fits(before, eager) else None
        return replace(close, unbiased=Unbiased.like(close.truth, eager, eps, written))

    def _is_in_domain(self, truth: Answer, eager: Answer) -> bool:
        """Return whether eager is finite wherever the truth is, and has NaN only if it usually does."""
        return all(
            torch.equal(widened(truth[path]).isfinite(), widened(output).isfinite())
            and (self._nan_is_usual or not widened(output).isnan().any())
            for path, output in eager.items()
            if not (is_finite(output) and is_finite(truth[path]))
        )

    def _truth(self, oracle: Oracle, inputs: list[Any], mode: Mode = None) -> Answer:
        self._release_memory()
        return oracle.truth(inputs, self._dtypes, mode) if self._has_float64 else {}

    def _best_answer(self, oracle: Oracle, inputs: list[Any], mode: Mode = None) -> Answer:
        return self._truth(oracle, inputs, mode) or oracle.eager(inputs, mode).answer

    def _release_memory(self) -> None:
        """Free cached GPU memory after a large case, so that the judge's peak ends before the worker's."""
        if self._problem.device.type == "cuda" and self.bytes >= LARGE_BYTES:
            torch.cuda.empty_cache()

    def _label(self, recipe: CaseRecipe) -> str:
        is_perturbed = recipe.is_perturbed and "weights" not in recipe.distribution.label
        perturbed = ", with perturbed weights" if is_perturbed else ""
        filled = ", with other values for its ones and zeros" if recipe.fill and not recipe.call else ""
        is_one_of_many = len(self._problem.shapes) > 1 or self._shape.sizes
        return (
            recipe.distribution.label
            + perturbed
            + filled
            + (f", at {self._shape.label}" if is_one_of_many else "")
        )


def _keeps_nan(answers: list[torch.Tensor], controls: list[torch.Tensor]) -> KeepsNaN:
    """Require a NaN where every answer has one, and where other values in its place change the output.

    PyTorch also spreads a NaN by multiplying it with a masked zero, which a kernel need not copy.
    """
    eager = answers[0]
    required = (
        widened(controls[0]) != widened(controls[1])
        if controls
        else torch.zeros_like(eager, dtype=torch.bool)
    )
    for answer in answers:
        required &= widened(answer).isnan() if _fits(answer, eager) else False
    return KeepsNaN(widened(eager), eager.dtype, required)


def _following(choices: list[Choice]) -> Mode:
    return FollowChoices(choices) if choices else None


@contextmanager
def _with_other_roundings(choices: list[Choice]) -> Iterator[None]:
    with _following(choices) or nullcontext(), OtherWayAtTies():  # type: ignore[no-untyped-call]
        yield


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _fits(other: torch.Tensor | None, eager: torch.Tensor) -> bool:
    """Return whether an output has eager's shape. One that depends on the values may differ in float64."""
    return other is not None and other.shape == eager.shape
