"""Holds an export's code and call counts, and each model's state at construction."""

import inspect
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from evolve.runtime import building, state
from evolve.runtime.embedding import Embedded
from evolve.runtime.guards import CallPattern, Machine, plain_tensors
from evolve.runtime.overlap import any_overlap
from evolve.runtime.serializer import Serializer

OVERLAPPING = "an argument that is overwritten overlaps another"


@dataclass
class ExportBundle:
    """What all models of one export share: the sources, the judged calls, and the counters."""

    problem: Embedded
    kernel: Embedded
    seed: Embedded | None  # only if it is the user's own
    seed_is_general: bool  # it is a function that they ship, and not a file that was written for this problem
    patterns: Sequence[CallPattern]
    machine: Machine
    overwrites: Sequence[int]  # the positions of the inputs that the kernel writes to
    calls: Counter[str] = field(default_factory=Counter)
    fallbacks: Counter[str] = field(default_factory=Counter)
    serializer: Serializer = field(default_factory=Serializer)

    @cached_property
    def mentions_dropout(self) -> bool:
        return "dropout" in self.problem.text.lower()

    @cached_property
    def fixed_inputs(self) -> list[int]:
        """The positions of the inputs that the kernel may repack once."""
        return list(getattr(self.problem.module, "get_fixed_inputs", list)())

    def written(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """Return the tensors of a call that the kernel overwrites."""
        return plain_tensors([inputs[at] for at in self.overwrites if at < len(inputs)])

    def overlaps(self, inputs: Sequence[Any], others: Sequence[torch.Tensor]) -> bool:
        """Return whether an overwritten input shares memory with another input, or with one of `others`."""
        read = [value for at, value in enumerate(inputs) if at not in self.overwrites]
        return any_overlap(self.written(inputs), [*plain_tensors(read), *others])

    def declared_inputs(self) -> set[int]:
        """Return the positions of the inputs whose values the kernel may rely on."""
        names = ("get_structured_inputs", "get_recorded_inputs")
        return {
            at
            for name in names
            if hasattr(self.problem.module, name)
            for at in getattr(self.problem.module, name)()
        }

    def count(self, target: str, reason: str | None) -> None:
        """Count a call by where it went. Each reason for a fallback is logged once."""
        self.calls[target] += 1
        if reason:
            if reason not in self.fallbacks:
                logging.getLogger(__name__).warning("Falling back to the %s: %s.", target, reason)
            self.fallbacks[reason] += 1


class InitialState(NamedTuple):
    """A model as its constructor left it."""

    construction: inspect.BoundArguments
    structure: list[Any]
    settings: dict[str, Any]
    modes: list[bool]

    def alteration(self, model: nn.Module, model_class: type[nn.Module]) -> str | None:
        """Return how a model now differs from the one that was judged, if it does."""
        now = state.settings(model)
        has_its_settings = all(name in now and now[name] == value for name, value in self.settings.items())
        if not has_its_settings or state.structure(model) != self.structure:
            return "the model's layers or settings have changed since it was constructed"
        if ours := state.constants(model):
            arguments, keywords = self.construction.args, self.construction.kwargs
            original = building.build(partial(model_class, **keywords), arguments, torch.device("cpu"), None)
            for name, judged in state.constants(original).items():
                if name not in ours or not torch.equal(ours[name], judged.to(ours[name])):
                    return f"the kernel was judged with other values in {name}"
        return None
