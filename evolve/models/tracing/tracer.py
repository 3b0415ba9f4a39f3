"""Notes every call of PyTorch, without keeping its tensors alive."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from evolve.models.tracing import names
from evolve.tensors import trees

# What these tell follows from the layouts, so it may be a constant of the program.
_LAYOUT_QUERIES = re.compile(
    r".*\.(__get__|__len__|size|n?dim(ension)?|stride|numel|nelement|element_size|storage_offset|type"
    r"|result_type|get_device|is_(contiguous|floating_point|complex|signed))"
)
_IN_PLACE = re.compile(r".*([^_]_|\.__(setitem|i(add|sub|mul|\w*div|mod|pow|and|or|xor|\w+shift))__)")


@dataclass(frozen=True, eq=False)
class Value:
    """Stands for a tensor."""

    memory: int  # the same for its views, and unique while it lives


@dataclass(frozen=True)
class Step:
    function: str | None  # None if no program can hold it
    arguments: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()
    result: Any = None
    written: tuple[int, ...] = ()  # memories


class Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._values = WeakIdKeyDictionary()
        self.is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def value_of(self, tensor: torch.Tensor) -> Value:
        if (value := self._values.get(tensor)) is None:
            has_memory = tensor.layout is torch.strided
            value = self._values[tensor] = Value(tensor.untyped_storage()._cdata if has_memory else 0)
        return value  # type: ignore[no-any-return]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_paused:
            return func(*args, **(kwargs or {}))
        return self.call(func, args, kwargs or {})

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        self.note(function, args, kwargs, result)
        return result

    def note(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
        """Returns whether the call was a step."""
        if is_transformed():
            self.steps.append(Step(None))
            return True
        name = names.name_of(function)
        written = written_by(name, args, kwargs)
        if not written and not trees.tensors(result, ""):
            if _LAYOUT_QUERIES.fullmatch(name or "") or not trees.tensors([args, kwargs], ""):
                return False
            name = None  # the values leave PyTorch, as in `item`
        elif not written and args and result is args[0] and name not in (None, "Tensor.contiguous"):
            return False  # such as dropout that is off
        arguments, keywords, result = self._as_values([args, kwargs, result])
        memories = tuple(self.value_of(one).memory for one in written)
        self.steps.append(Step(name, arguments, tuple(keywords.items()), result, memories))
        return True

    def _as_values(self, tree: Any) -> Any:
        return trees.map_tensors(self.value_of, tree)


def is_transformed() -> bool:
    """Under `vmap`, `grad` or forward-mode differentiation, a tensor is more than its memory."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def written_by(name: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    name = name or ""
    targets = [kwargs.get("out")]
    if _IN_PLACE.fullmatch(name) or (
        kwargs.get("inplace") and kwargs.get("training", True) and kwargs.get("p", 1)
    ):
        targets += args[:1]
    if name == "F.batch_norm" and kwargs.get("training"):
        targets += args[1:3]
    if name == "F.instance_norm" and kwargs.get("use_input_stats"):
        targets += kwargs.get("running_mean"), kwargs.get("running_var")
    return list(trees.tensors(targets, "").values())
