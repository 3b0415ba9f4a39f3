"""Holds a model's outputs to the judge's rule: about as close to a wider dtype's as eager PyTorch's are."""

import copy
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from evolve.errors import UsageError
from evolve.fitness import trees, weights
from evolve.fitness.judge import families
from evolve.fitness.judge.tolerance import Close, fault_in
from evolve.models.extraction.operators import distance
from evolve.models.reports import Drift
from evolve.models.workloads import Workload
from evolve.records import Precision

Outputs = list[dict[str, torch.Tensor]]  # of each call of the model
_DRAWS = 2


class Wrong(Exception):
    pass


@dataclass(frozen=True)
class _Draw:
    seed: int
    eager: Outputs
    expected: dict[str, Close]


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
                ours = _joined(_observe(self._workload, draw.seed, draw.eager))
            for path, eager in _joined(draw.eager).items():
                if path not in ours or ours[path].shape != eager.shape:
                    raise Wrong(f"{path} is missing, or has another shape")
                if fault := fault_in(ours[path], draw.expected[path]):
                    raise Wrong(f"{path}: {fault}")
                from_eager = max(from_eager, distance(ours[path], eager) if eager.any() else 0)
                used = max(used, draw.expected[path].compare(ours[path]).tolerance_used)
        return Drift(from_eager, used)

    def _draw(self, seed: int) -> _Draw:
        calls = _observe(self._workload, seed, None)
        if not (eager := _joined(calls)):
            raise UsageError("the model returns no floats, so no test could tell how far its outputs drift")
        truth, nudged = self._widened(seed, calls), {}
        if _shapes(truth) != _shapes(eager):  # its sensitivity must stand in for its error
            with _nudged(self._workload.model):
                truth, nudged = eager, _joined(_observe(self._workload, seed, calls))
        expected = {
            path: Close.around(truth[path], one).limited_by(one, nudged.get(path), self._precision)
            for path, one in eager.items()
        }
        draw = _Draw(seed, calls, expected)
        for path, again in _joined(_observe(self._workload, seed, calls)).items():
            if path not in expected or fault_in(again, expected[path]) or distance(again, eager[path]) > 0.02:
                raise UsageError("the model answers the same inputs differently; is it in training mode?")
        return draw

    def _widened(self, seed: int, forced: Outputs) -> dict[str, torch.Tensor]:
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


def _observe(workload: Workload, seed: int, forced: Outputs | None) -> Outputs:
    calls: Outputs = []

    def note(_module: nn.Module, _args: Any, result: Any) -> None:
        floats = _floats(result)
        calls.append({path: one.clone() for path, one in floats.items()})
        if workload.driver and forced and len(calls) <= len(forced):
            for path, theirs in forced[len(calls) - 1].items():
                if path in floats and floats[path].shape == theirs.shape and 0 not in floats[path].stride():
                    floats[path].copy_(theirs)

    with workload.model.register_forward_hook(note):
        result = workload.prepared(seed)()
    return calls or [_floats(result)]


def _floats(tree: Any) -> dict[str, torch.Tensor]:
    return {path: one for path, one in trees.tensors(tree, "output").items() if one.is_floating_point()}


def _joined(calls: Outputs) -> dict[str, torch.Tensor]:
    parts = defaultdict(list)
    for call in calls:
        for path, one in call.items():
            parts[path].append(one)
    return {
        path: all[0] if len(all) == 1 else torch.cat([one.flatten() for one in all])
        for path, all in parts.items()
    }


def _shapes(outputs: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {path: one.shape for path, one in outputs.items()}


@contextmanager
def _nudged(model: nn.Module) -> Iterator[None]:
    """In place, for there may be no room for a copy on the device."""
    saved = [(one, one.to("cpu", copy=True)) for one in model.parameters()]
    for one, _ in saved:
        one.copy_(families.nudge(one, torch.Generator(one.device)))
    try:
        yield
    finally:
        for one, values in saved:
            one.copy_(values)
