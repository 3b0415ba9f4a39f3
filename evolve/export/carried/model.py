"""What an exported `ModelNew` adds to the reference."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import nn

from evolve.export.carried import building
from evolve.export.carried.custom_op import CustomOp
from evolve.export.carried.layouts import bind
from evolve.export.carried.routing import Kit, Origin, Router
from evolve.fitness import trees, weights

NO_BACKWARD = "this evolved kernel has no backward pass; use the original code wherever gradients are needed"
# Models that are alike share a number, and so a compiled graph. Their weights tell them apart.
_numbers: dict[str, int] = {}
_models: "WeakSet[Guarded]" = WeakSet()
_owners: "WeakValueDictionary[tuple[int, ...], Guarded]" = WeakValueDictionary()


class Guarded(nn.Module):
    """A subclass also extends the reference, and so has its constructor and its state dict."""

    _kit: ClassVar[Kit]
    _input_names: ClassVar[list[str]]
    _custom_op: ClassVar[CustomOp | None] = None

    def __init_subclass__(cls, kit: Kit | None = None, op_name: str = "", result: Any = ...) -> None:
        """With no `result`, what a call returns is not known ahead, and it breaks a compiled graph."""
        if kit:
            cls._kit = kit
            cls._input_names = list(inspect.signature(kit.problem.module.Model.forward).parameters)[1:]
            if result is not ...:
                cls._custom_op = CustomOp(op_name, result, kit.overwrites, _run, _run_on_fakes)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        weights.switch_off_dropout(self)
        construction = bind(self._kit.problem.module.Model.__init__, *arguments, **keywords)
        self._origin = Origin(
            construction, building.structure(self), building.modes(self, self._kit.problem.text)
        )
        self._enlist()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_router": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._enlist()

    def refresh(self) -> None:
        """Call this after changing a plain attribute, or a weight through `.data` or in inference mode."""
        self._router.refresh()
        likeness = repr((self._origin.construction, building.structure(self)))
        self._number = _numbers.setdefault(likeness, len(_numbers))

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*arguments, **keywords)
        self.refresh()  # weights that were made in inference mode show no sign of a write

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if not (keywords or torch.compiler.is_compiling() or self._may_need_gradients(inputs)):
            return self._router.call(inputs)
        for name in self._input_names[len(inputs) :]:
            if name not in keywords:
                break
            inputs = (*inputs, keywords.pop(name))
        if torch.compiler.is_compiling():
            is_plain = not (keywords or torch.is_autocast_enabled(self._kit.machine.device))
            if self._custom_op and is_plain and not self._needing_gradients(inputs):
                return self._custom_op.call(_handle(self), inputs, _weights(self))
            return torch.compiler.disable(self._run)(inputs, keywords)
        return self._run(inputs, keywords)

    def _run(self, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            if not keywords:
                return self._router.call(inputs)
            self._kit.count("reference", "these keyword arguments were not judged")
            return self._router.reference()(*inputs, **keywords)
        needing = self._needing_gradients([*inputs, keywords])
        if needing and self._kit.overwrites:
            raise RuntimeError(f"{NO_BACKWARD}. It works in place, so call it under torch.no_grad()")
        with torch.no_grad():
            result = self._run(inputs, keywords)
        if needing:
            return trees.map_tensors(lambda one: _NoBackward.apply([one], *needing), result)  # type: ignore[no-untyped-call]
        return result

    def _may_need_gradients(self, inputs: Sequence[Any]) -> bool:
        """A quick look, for the usual call."""
        return torch.is_grad_enabled() and (
            bool(self._parameters or self._modules)
            or any(getattr(one, "requires_grad", isinstance(one, (list, tuple, dict))) for one in inputs)
        )

    def _needing_gradients(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        if not torch.is_grad_enabled():
            return []
        return [one for one in [*trees.tensors(inputs, "").values(), *self.parameters()] if one.requires_grad]

    def _enlist(self) -> None:
        self._router = Router(self._kit, self, self._origin)
        self.refresh()
        _models.add(self)


class _NoBackward(torch.autograd.Function):
    """Without this, gradients would silently stop at the kernel."""

    @staticmethod
    def forward(ctx: Any, output: list[torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        return output[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError(NO_BACKWARD)


class _Reference(nn.Module):
    def __init__(self, model: Guarded) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        return super(Guarded, self.model).forward(*inputs)


def _run(number: int, inputs: Sequence[Any], given: Sequence[torch.Tensor]) -> Any:
    key = (number, *(one.data_ptr() for one in given))
    if (model := _owners.get(key)) is None or _identity(model) != key:
        model = _owners[key] = _find(lambda one: _identity(one) == key)
    with torch.no_grad():
        return model._router.call(inputs)


def _handle(model: Guarded) -> int:
    return 2 * model._number + int(model.training)


def _weights(model: Guarded) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]


def _identity(model: Guarded) -> tuple[int, ...]:
    return (_handle(model), *(one.data_ptr() for one in _weights(model)))


def _find(test: Callable[[Guarded], bool]) -> Guarded:
    for model in filter(test, _models):
        return model
    raise RuntimeError("this graph calls an evolved kernel, whose model is gone or has other weights")


def _run_on_fakes(number: int, inputs: Sequence[Any], fakes: Sequence[torch.Tensor]) -> Any:
    """The reference tells torch.compile the shapes of the results."""
    reference = _Reference(_find(lambda one: _handle(one) == number and len(_weights(one)) == len(fakes)))
    names = [name for name, _ in (*reference.named_parameters(), *reference.named_buffers())]
    with torch.no_grad():
        return torch.func.functional_call(reference, dict(zip(names, fakes, strict=True)), tuple(inputs))
