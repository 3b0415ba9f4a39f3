"""Records and steers the operators that choose among values, such as topk, sort and argmax."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_RANKING = {"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "median"}  # one choice for each row
_SLIDING = {"cummax": 0, "cummin": 0, "max_pool2d_with_indices": 2, "max_pool3d_with_indices": 3}
_TIMES_EAGER = 4
_BELOW_ROUNDING = 1e-8  # of a value; it separates equal ones and reorders no others
_HUGE = 1e300


def chosen_indices(op: Any, result: Any) -> torch.Tensor | None:
    """Return the indices among an operator's results, if it is one that chooses."""
    name = op.overloadpacket.__name__
    if (name not in _RANKING and name not in _SLIDING) or op._schema.is_mutable:
        return None
    indices: torch.Tensor | None = result[1] if isinstance(result, tuple) else None
    return result if name.startswith("arg") else indices


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return all of an operator's arguments by name, with its defaults."""
    declared = op._schema.arguments
    given = {argument.name: value for argument, value in zip(declared, args, strict=False)}
    return {argument.name: argument.default_value for argument in declared} | given | dict(kwargs or {})


@dataclass
class Choice:
    """One call of a choosing operator, as eager PyTorch made it."""

    name: str
    arguments: dict[str, Any]  # all but the scores
    scores: torch.Tensor
    indices: torch.Tensor
    margin: torch.Tensor | None = None  # for each row: how far rounding may have moved its scores

    @property
    def rows(self) -> int:
        """Return the number of choices that are made independently."""
        return self.indices.numel() if self.name in _SLIDING else len(self.as_rows(self.scores))

    def as_rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return scores or indices as a matrix, with a row for each choice."""
        if axes := _SLIDING.get(self.name):
            return tensor.reshape(-1, tensor.shape[-axes:].numel())
        if (dim := self.arguments["dim"]) is None or not self.scores.ndim:
            return tensor.reshape(1, -1)
        moved = (tensor if tensor.ndim == self.scores.ndim else tensor.unsqueeze(dim)).movedim(dim, -1)
        return moved.reshape(-1, moved.shape[-1])

    def from_rows(self, rows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """Undo `as_rows`."""
        dim = self.arguments.get("dim")
        if dim is None or not like.ndim or like.ndim != self.scores.ndim:
            return rows.reshape(like.shape)
        return rows.reshape(like.movedim(dim, -1).shape).movedim(-1, dim).contiguous()

    def result(self, scores: torch.Tensor, indices: torch.Tensor) -> Any:
        """Return what the operator would, had it chosen these indices."""
        if self.name.startswith("arg"):
            return indices
        return self.from_rows(self.as_rows(scores).gather(1, self.as_rows(indices)), indices), indices


class _ChoiceMode(TorchDispatchMode):
    """A dispatch mode that passes each call of the named operators to `_steer`."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = names
        self._count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        if name not in self._names or (indices := chosen_indices(op, result)) is None or not indices.numel():
            return result
        arguments = named_arguments(op, args, kwargs)
        choice = Choice(name, arguments, arguments.pop("self"), indices)
        self._count += 1
        steered = self._steer(self._count - 1, choice, lambda scores: op(scores, *args[1:], **kwargs or {}))
        return result if steered is None else choice.result(choice.scores, steered)

    def _steer(self, number: int, choice: Choice, run: Any) -> torch.Tensor | None:
        """Return the indices to use in place of the operator's own, if any."""
        raise NotImplementedError


class RecordChoices(_ChoiceMode):
    """Records the choices that the named operators make."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(names)
        self.choices: list[Choice] = []

    def _steer(self, number: int, choice: Choice, run: Any) -> None:
        self.choices.append(
            Choice(choice.name, choice.arguments, choice.scores.clone(), choice.indices.clone())
        )


class FollowChoices(_ChoiceMode):
    """Chooses as eager did, so that another run differs from eager by rounding alone."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        super().__init__({choice.name for choice in choices})
        self._choices = choices

    def _steer(self, number: int, choice: Choice, run: Any) -> torch.Tensor | None:
        if not (eager := _counterpart(self._choices, number, choice)):
            return None
        if eager.margin is None:  # the first run to follow is the most accurate one
            errors = (choice.scores.double() - eager.scores.double()).abs().nan_to_num(0, 0, 0)
            eager.margin = _TIMES_EAGER * eager.as_rows(errors).amax(1, keepdim=True)
        return eager.indices.clone()


class BreakTies(_ChoiceMode):
    """Makes other choices where scores are equal within their margins.

    The first two attempts prefer the lowest and the highest index, and later ones are random. `guides` holds
    the indices that a kernel returned for a choice: where those are valid they are taken.
    """

    def __init__(self, choices: Sequence[Choice], attempt: int, guides: Mapping[int, torch.Tensor]) -> None:
        super().__init__({choice.name for choice in choices})
        self._choices = choices
        self._attempt = attempt
        self._guides = guides
        self.picked: list[torch.Tensor] = []  # for each ranking that it untied: each row's indices, ascending
        self._generator = torch.Generator(choices[0].scores.device).manual_seed(attempt)

    def _steer(self, number: int, choice: Choice, run: Any) -> torch.Tensor | None:
        eager, scores = _counterpart(self._choices, number, choice), choice.as_rows(choice.scores).double()
        margin = eager.margin if eager and eager.margin is not None else scores.new_zeros(1, 1)
        if choice.arguments.get("stable") and not margin.any():
            return None
        if eager and number in self._guides and choice.name in _RANKING:
            return _guided(choice, scores, margin, self._guides[number])
        result = run(choice.from_rows(self._untied(choice, scores, margin), choice.scores))
        indices: torch.Tensor = result[1] if isinstance(result, tuple) else result
        if eager and choice.name in _RANKING:
            self.picked.append(choice.as_rows(indices).sort(1).values)
        if choice.arguments.get("sorted", True):
            return indices
        rows = choice.as_rows(indices)
        return choice.from_rows(rows.gather(1, self._random_offsets(rows).argsort(1)), indices)

    def _untied(self, choice: Choice, scores: torch.Tensor, margin: torch.Tensor) -> torch.Tensor:
        """Return the scores with no two equal."""
        scores, offsets = scores.clamp(-_HUGE, _HUGE), self._random_offsets(scores)
        step = scores.abs() * _BELOW_ROUNDING + 1 / _HUGE if choice.scores.is_floating_point() else 0.25
        return scores + offsets * (margin + step if self._attempt > 1 else step)

    def _random_offsets(self, like: torch.Tensor) -> torch.Tensor:
        """Return a number from −1 to 1 for each element of a matrix."""
        offsets = torch.empty(like.shape, dtype=torch.float64, device=like.device)
        if self._attempt > 1:
            # Every other attempt gives all rows the same offsets, as a kernel's own preference would.
            drawn = torch.empty_like(offsets[: 1 if self._attempt % 2 else None])
            return offsets.copy_(drawn.uniform_(-1, 1, generator=self._generator))
        first = -1 if self._attempt else 1
        return offsets.copy_(torch.linspace(first, -first, like.shape[1], dtype=torch.float64))


def _guided(choice: Choice, scores: torch.Tensor, margin: torch.Tensor, guide: torch.Tensor) -> torch.Tensor:
    """Return the guide in each row where it names distinct scores that are as good as the operator's own."""
    own, theirs = choice.as_rows(choice.indices), choice.as_rows(guide.long().reshape(choice.indices.shape))
    inside = theirs.clamp(0, scores.shape[1] - 1)
    best, named = scores.gather(1, own), scores.gather(1, inside)
    if not choice.arguments.get("sorted", True):
        best, named = best.sort(1).values, named.sort(1).values
    is_as_good = (best == named) | ((best - named).abs() <= 2 * margin)
    is_distinct = (inside.sort(1).values.diff(dim=1) > 0).all(1, keepdim=True)
    is_valid = (is_as_good & (inside == theirs)).all(1, keepdim=True) & is_distinct
    return choice.from_rows(inside.where(is_valid, own), choice.indices)


def _counterpart(choices: Sequence[Choice], number: int, choice: Choice) -> Choice | None:
    """Return eager's choice at the same point of its run, unless the runs have parted ways."""
    if number < len(choices) and (eager := choices[number]).name == choice.name:
        same = (eager.scores.shape, eager.indices.shape) == (choice.scores.shape, choice.indices.shape)
        return eager if same else None
    return None
