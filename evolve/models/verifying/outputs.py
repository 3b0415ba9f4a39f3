"""Holds a model's outputs to the judge's rule: about as close to a wider dtype's as eager PyTorch's are."""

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

Outputs = dict[str, torch.Tensor]
_DRAWS = 2
_BEYOND_ROUNDING = 0.2  # of the outputs' size
_FLIPS_OVER_EAGER, _FLIPPED_SHARE = 4, 0.02


class Wrong(Exception):
    pass


@dataclass(frozen=True)
class _Mostly:
    """The right answer for integers, such as tokens. Near a tie, rounding may flip a few."""

    eager: torch.Tensor
    allowed: float

    def compare(self, output: torch.Tensor) -> ToleranceResult:
        if (flips := int((output != self.eager).sum())) > self.allowed:
            return ToleranceResult(f"{flips:,} of {output.numel():,} integers differ")
        return ToleranceResult(None)


@dataclass(frozen=True)
class _CheckedRun:
    seed: int
    calls: list[Outputs]  # eager's
    expected: dict[str, Close | _Mostly]


class Checker:
    """A driver is handed eager's outputs after each call, so one other token cannot derail the rest."""

    def __init__(self, workload: Workload, precision: Precision) -> None:
        self._workload = workload
        self._precision = precision
        self._draws = [self._draw(secrets.randbits(31)) for _ in range(_DRAWS)]

    def check(self, setting: Callable[[], AbstractContextManager[None]]) -> Drift:
        """Of the model as it is within `setting`. Raises Wrong."""
        from_eager = used = 0.0
        for draw in self._draws:
            with setting():
                ours = _joined(_observe(self._workload, draw.seed, draw.calls))
            for path, eager in _joined(draw.calls).items():
                if path not in ours or ours[path].shape != eager.shape:
                    raise Wrong(f"{path} is missing, or has another shape")
                if (finding := draw.expected[path].compare(ours[path])).fault:
                    raise Wrong(f"{path}: {finding.fault}")
                if eager.is_floating_point() and eager.any():
                    from_eager = max(from_eager, distance(ours[path], eager))
                used = max(used, finding.tolerance_used)
        return Drift(from_eager, used)

    def _draw(self, seed: int) -> _CheckedRun:
        calls = require_checkable(self._workload, seed)
        eager, truth, nudged = _joined(calls), self._widened(seed, calls), {}
        if not resemble(truth, eager):  # its sensitivity must stand in for its error
            with _nudged(self._workload.model):
                truth, nudged = eager, _joined(_observe(self._workload, seed, calls))
            nudged = {
                path: one for path, one in nudged.items() if path in eager and one.shape == eager[path].shape
            }
        return _CheckedRun(
            seed,
            calls,
            {path: self._expect(one, truth[path], nudged.get(path)) for path, one in eager.items()},
        )

    def _expect(
        self, eager: torch.Tensor, truth: torch.Tensor, nudged: torch.Tensor | None
    ) -> Close | _Mostly:
        if eager.is_floating_point():
            return Close.around(truth, eager).limited_by(eager, nudged, self._precision)
        flips = int((eager != (truth if nudged is None else nudged)).sum())
        return _Mostly(eager, _FLIPS_OVER_EAGER * flips + _FLIPPED_SHARE * eager.numel())

    def _widened(self, seed: int, forced: list[Outputs]) -> Outputs:
        """Empty if the model has no wider form here."""
        model, device = self._workload.model, self._workload.device
        is_half = any(one.is_floating_point() and one.itemsize < 4 for one in weights.named(model).values())
        wide = torch.float32 if is_half else torch.float64

        def widen(_: nn.Module, args: Any, kwargs: Any) -> Any:
            def one_wider(one: Any) -> Any:
                return one.to(wide) if isinstance(one, torch.Tensor) and one.is_floating_point() else one

            return tuple(map(one_wider, args)), {name: one_wider(one) for name, one in kwargs.items()}

        try:
            twin = copy.deepcopy(model)
            weights.convert(twin, device, wide)
            twin.register_forward_pre_hook(widen, with_kwargs=True)
            found = _joined(_observe(replace(self._workload, model=twin), seed, forced))
        except (RuntimeError, TypeError, ValueError, AssertionError):
            return {}
        return found if any(one.dtype == wide for one in found.values()) else {}


def require_checkable(workload: Workload, seed: int = 0) -> list[Outputs]:
    """Returns the outputs of each call of the model, and then the driver's."""
    calls = _observe(workload, seed, [])
    if not any(calls):
        raise UsageError(
            "neither the model nor its driver returns a tensor, so nothing could check a kernel in it"
        )
    if not resemble(_joined(_observe(workload, seed, calls)), _joined(calls)):
        raise UsageError(
            "the model answers the same inputs differently, so nothing could check a kernel in it"
        )
    return calls


def tensors_in(tree: Any, name: str) -> Outputs:
    found = {}
    for path, leaf in trees.leaves(tree, name).items():
        if isinstance(leaf, torch.Tensor):
            found[path] = torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf
        elif is_dataclass(leaf) and not isinstance(leaf, type):
            found |= tensors_in({field: getattr(leaf, field) for field in leaf.__dataclass_fields__}, path)
    return found


def _observe(workload: Workload, seed: int, forced: list[Outputs]) -> list[Outputs]:
    run = workload.prepared(seed)
    if not workload.driver:
        with seeded(seed, workload.device):
            return [tensors_in(run(), "output")]
    calls: list[Outputs] = []

    def note(_module: nn.Module, _args: Any, result: Any) -> None:
        ours = tensors_in(result, "output")
        calls.append({path: one.clone() for path, one in ours.items()})
        for path, theirs in (forced[len(calls) - 1] if len(calls) < len(forced) else {}).items():
            if path in ours and ours[path].shape == theirs.shape and 0 not in ours[path].stride():
                ours[path].copy_(theirs)

    with workload.model.register_forward_hook(note):
        result = run()
    return [*calls, tensors_in(result, "the driver's result")]


def _joined(calls: list[Outputs]) -> Outputs:
    parts = defaultdict(list)
    for call in calls:
        for path, one in call.items():
            parts[path].append(one)
    return {
        path: each[0] if len(each) == 1 else torch.cat([one.flatten() for one in each])
        for path, each in parts.items()
    }


def resemble(a: Outputs, b: Outputs) -> bool:
    """Whether they are the same function's, however coarsely rounded."""
    return a.keys() == b.keys() and all(
        a[path].shape == one.shape
        and not (one.is_floating_point() and distance(a[path], one) > _BEYOND_ROUNDING)
        for path, one in b.items()
    )


@contextmanager
def _nudged(model: nn.Module) -> Iterator[None]:
    """In place, for there may be no room for a copy on the device."""
    saved = [(one, one.to("cpu", copy=True)) for one in model.parameters()]
    for one, _ in saved:
        one.copy_(distributions.nudge(one, torch.Generator(one.device)))
    try:
        yield
    finally:
        for one, values in saved:
            one.copy_(values)
