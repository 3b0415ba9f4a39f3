"""Checks a model's outputs by the judge's rule: about as close to a wider dtype's as eager's are."""

import copy
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import torch
from torch import nn

from evolve.core.errors import UsageError
from evolve.core.records import Precision
from evolve.fitness.judge.inputs import distributions
from evolve.models.distances import distance
from evolve.models.reports import Drift
from evolve.models.workloads import Workload
from evolve.tensors import trees, weights
from evolve.tensors.seeding import seeded
from evolve.tensors.tolerance import Close, ToleranceResult
from evolve.utils.plurals import counted

Outputs = dict[str, torch.Tensor]
_DRAWS = 2
_MAX_ROUNDING_DISTANCE = 0.2  # relative to the outputs' size; rounding explains no more
_FLIPS_OVER_EAGER, _FLIPPED_SHARE = 4, 0.02


class WrongOutput(Exception):
    """The model's outputs fail the check."""


@dataclass(frozen=True)
class _MostlyEqual:
    """The expected value of an integer output, such as tokens. Near a tie, rounding may change a few."""

    eager: torch.Tensor
    allowed: float

    def compare(self, output: torch.Tensor) -> ToleranceResult:
        """Return a fault if more integers differ from eager's than are allowed."""
        if (flips := int((output != self.eager).sum())) > self.allowed:
            verb = "differs" if flips == 1 else "differ"
            return ToleranceResult(f"{flips:,} of {counted(output.numel(), 'integer')} {verb}")
        return ToleranceResult(None)


@dataclass(frozen=True)
class _CheckedRun:
    """One run of the unchanged model, with what is expected of each output."""

    seed: int
    calls: list[Outputs]  # eager's
    expected: dict[str, Close | _MostlyEqual]


class OutputChecker:
    """Compares a patched model's outputs with the unchanged model's, on fresh inputs.

    A driver gets eager's outputs after each call, so that one different token cannot change all later calls.
    """

    def __init__(self, workload: Workload, precision: Precision) -> None:
        self._workload = workload
        self._precision = precision
        self._runs = [self._reference_run(secrets.randbits(31)) for _ in range(_DRAWS)]

    def check(self, context: Callable[[], AbstractContextManager[None]]) -> Drift:
        """Run the model inside `context`, and return how far its outputs moved. Raises WrongOutput."""
        from_eager = used = 0.0
        for run in self._runs:
            with context():
                outputs = _concatenate(_record_outputs(self._workload, run.seed, run.calls))
            for path, eager in _concatenate(run.calls).items():
                if path not in outputs or outputs[path].shape != eager.shape:
                    raise WrongOutput(f"{path} is missing, or has another shape")
                if (result := run.expected[path].compare(outputs[path])).fault:
                    raise WrongOutput(f"{path}: {result.fault}")
                if eager.is_floating_point() and eager.any():
                    from_eager = max(from_eager, distance(outputs[path], eager))
                used = max(used, result.tolerance_used)
        return Drift(from_eager, used)

    def _reference_run(self, seed: int) -> _CheckedRun:
        calls = require_checkable(self._workload, seed)
        eager, truth, nudged = _concatenate(calls), self._high_precision_outputs(seed, calls), {}
        if not roughly_equal(truth, eager):  # estimate its error from its sensitivity
            with _nudged(self._workload.model):
                truth, nudged = eager, _concatenate(_record_outputs(self._workload, seed, calls))
            nudged = {
                path: tensor
                for path, tensor in nudged.items()
                if path in eager and tensor.shape == eager[path].shape
            }
        return _CheckedRun(
            seed,
            calls,
            {path: self._expect(tensor, truth[path], nudged.get(path)) for path, tensor in eager.items()},
        )

    def _expect(
        self, eager: torch.Tensor, truth: torch.Tensor, nudged: torch.Tensor | None
    ) -> Close | _MostlyEqual:
        if eager.is_floating_point():
            return Close.from_truth(truth, eager).limited_by(eager, nudged, self._precision)
        flips = int((eager != (truth if nudged is None else nudged)).sum())
        return _MostlyEqual(eager, _FLIPS_OVER_EAGER * flips + _FLIPPED_SHARE * eager.numel())

    def _high_precision_outputs(self, seed: int, forced: list[Outputs]) -> Outputs:
        """Return the outputs of a copy in a wider dtype, or nothing if the model cannot run in one here."""
        model, device = self._workload.model, self._workload.device
        is_half = any(
            weight.is_floating_point() and weight.itemsize < 4 for weight in weights.named(model).values()
        )
        wide = torch.float32 if is_half else torch.float64

        def widen_value(value: Any) -> Any:
            return value.to(wide) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

        def widen(_: nn.Module, args: Any, kwargs: Any) -> Any:
            return tuple(map(widen_value, args)), {name: widen_value(value) for name, value in kwargs.items()}

        try:
            wide_model = copy.deepcopy(model)
            weights.convert(wide_model, device, wide)
            wide_model.register_forward_pre_hook(widen, with_kwargs=True)
            outputs = _concatenate(_record_outputs(replace(self._workload, model=wide_model), seed, forced))
        except (RuntimeError, TypeError, ValueError, AssertionError):
            return {}
        return outputs if any(tensor.dtype == wide for tensor in outputs.values()) else {}


def require_checkable(workload: Workload, seed: int = 0) -> list[Outputs]:
    """Return the outputs of each call of the model, and then the driver's.

    Raises UsageError if there are none, or if they are not repeatable.
    """
    calls = _record_outputs(workload, seed, [])
    if not any(calls):
        raise UsageError(
            "neither the model nor its driver returns a tensor, so nothing could check a kernel in it"
        )
    if not roughly_equal(_concatenate(_record_outputs(workload, seed, calls)), _concatenate(calls)):
        raise UsageError(
            "the model answers the same inputs differently, so nothing could check a kernel in it"
        )
    return calls


def tensors_in(tree: Any, name: str) -> Outputs:
    """Return the tensors in a nested value, dataclasses included, by path. Complex ones become real."""
    outputs = {}
    for path, leaf in trees.leaves(tree, name).items():
        if isinstance(leaf, torch.Tensor):
            outputs[path] = torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf
        elif is_dataclass(leaf) and not isinstance(leaf, type):
            outputs |= tensors_in({field: getattr(leaf, field) for field in leaf.__dataclass_fields__}, path)
    return outputs


def _record_outputs(workload: Workload, seed: int, forced: list[Outputs]) -> list[Outputs]:
    """Run one pass, and return each call's outputs. A driver gets those in `forced` in their place."""
    run = workload.prepared(seed)
    if not workload.driver:
        with seeded(seed, workload.device):
            return [tensors_in(run(), "output")]
    calls: list[Outputs] = []

    def record(_module: nn.Module, _args: Any, result: Any) -> None:
        outputs = tensors_in(result, "output")
        calls.append({path: tensor.clone() for path, tensor in outputs.items()})
        for path, eager in (forced[len(calls) - 1] if len(calls) < len(forced) else {}).items():
            if path in outputs and outputs[path].shape == eager.shape and 0 not in outputs[path].stride():
                outputs[path].copy_(eager)

    with workload.model.register_forward_hook(record):
        result = run()
    return [*calls, tensors_in(result, "the driver's result")]


def _concatenate(calls: list[Outputs]) -> Outputs:
    """Return one tensor for each path, with the values of all the calls."""
    parts = defaultdict(list)
    for call in calls:
        for path, tensor in call.items():
            parts[path].append(tensor)
    return {
        path: tensors[0] if len(tensors) == 1 else torch.cat([tensor.flatten() for tensor in tensors])
        for path, tensors in parts.items()
    }


def roughly_equal(a: Outputs, b: Outputs) -> bool:
    """Return whether two sets of outputs could come from one function, however coarsely rounded."""
    return a.keys() == b.keys() and all(
        a[path].shape == tensor.shape
        and not (tensor.is_floating_point() and distance(a[path], tensor) > _MAX_ROUNDING_DISTANCE)
        for path, tensor in b.items()
    )


@contextmanager
def _nudged(model: nn.Module) -> Iterator[None]:
    """Perturb the model's weights inside the block. It works in place, as a copy may not fit the device."""
    saved = [(parameter, parameter.to("cpu", copy=True)) for parameter in model.parameters()]
    for parameter, _ in saved:
        parameter.copy_(distributions.nudge(parameter, torch.Generator(parameter.device)))
    try:
        yield
    finally:
        for parameter, values in saved:
            parameter.copy_(values)
