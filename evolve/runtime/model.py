"""What an exported `ModelNew` adds to the reference."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import nn

from evolve.runtime import building, side_effects, state
from evolve.runtime.custom_op import CustomOp
from evolve.runtime.kit import ExportBundle, InitialState
from evolve.runtime.layouts import bind
from evolve.runtime.routing import Router
from evolve.tensors import trees

# Models that are alike share a number, and so a compiled graph. Their weights tell them apart.
_numbers: dict[str, int] = {}
_models: "WeakSet[Guarded]" = WeakSet()
_owners: "WeakValueDictionary[tuple[int, ...], Guarded]" = WeakValueDictionary()


class Guarded(nn.Module):
    """A subclass also extends the reference, and so has its constructor and its state dict."""

    _kit: ClassVar[ExportBundle]
    _input_names: ClassVar[list[str]]
    _custom_op: ClassVar[CustomOp | None] = None

    def __init_subclass__(cls, kit: ExportBundle | None = None, op_name: str = "", result: Any = ...) -> None:
        """With no `result`, what a call returns is not known ahead, and it breaks a compiled graph."""
        if kit:
            cls._kit = kit
            cls._input_names = list(inspect.signature(kit.problem.module.Model.forward).parameters)[1:]
            if result is not ...:
                cls._custom_op = CustomOp(
                    op_name, result, kit.overwrites, _run, _run_on_fakes, may_be_random=kit.mentions_dropout
                )

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        construction = bind(self._kit.problem.module.Model.__init__, *arguments, **keywords)
        modes = building.modes(self, self._kit.problem.text)
        self._origin = InitialState(construction, state.structure(self), state.settings(self), modes)
        self._frozen = False
        self._enlist()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_router": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
        self._enlist()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "_number" in vars(self) and f".{name}" in self._origin.settings:
            self._renumber()

    def freeze(self, frozen: bool = True) -> "Guarded":
        """Declare that the weights and buffers no longer change, so that the kernel may keep copies of them.

        `load_state_dict`, `to` and writes that autograd sees are still followed; others need `refresh`.
        """
        self._frozen = frozen
        self._enlist()
        return self

    def refresh(self) -> None:
        """Make the kernel take a frozen model's tensors anew."""
        self._router.refresh()

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        for name in self._input_names[len(inputs) :] if keywords else ():
            if name not in keywords:
                break
            inputs = (*inputs, keywords.pop(name))
        if not torch.compiler.is_compiling():
            return self._run(inputs, keywords)
        if keywords or self._needs_gradients(inputs) or side_effects.of_layers(self, frozen=self._frozen):
            return super().forward(*inputs, **keywords)
        if self._custom_op and not torch.is_autocast_enabled(self._kit.machine.device):
            return self._custom_op.call(_handle(self), inputs, _weights(self))
        return torch.compiler.disable(self._run)(inputs, keywords)

    def _run(self, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if keywords:
            reason = "these keyword arguments were not judged"
        elif self._needs_gradients(inputs):
            reason = "gradients are needed, and the kernel has no backward pass; use torch.no_grad()"
        elif is_transformed():
            reason = "the call is being traced or transformed, as by torch.func"
        else:
            return self._call_router(inputs)
        self._kit.count("reference", reason)
        return super().forward(*inputs, **keywords)

    def _call_router(self, inputs: Sequence[Any]) -> Any:
        if torch.is_grad_enabled():
            with torch.no_grad():  # the kernel's own parameters must not start a graph
                return self._call_router(inputs)
        result = self._router.call(inputs)
        if self._kit.overwrites:  # or autograd would go on trusting values that it has saved
            torch.autograd.graph.increment_version(self._kit.written(inputs))
        return result

    def _needs_gradients(self, inputs: Sequence[Any]) -> bool:
        if not torch.is_grad_enabled():
            return False
        own = _weights(self) if self._parameters or self._buffers or self._modules else []
        return any(tensor.requires_grad for tensor in trees.tensor_list(inputs) + own)

    def _enlist(self) -> None:
        self._router = Router(self._kit, self, self._origin, frozen=self._frozen)
        self._renumber()
        _models.add(self)

    def _renumber(self) -> None:
        settings = state.settings(self)
        # With no weights, nothing tells a model from its twins after a change that `__setattr__` cannot see.
        can_change_unseen = bool(self._modules) or any(isinstance(one, list) for one in settings.values())
        own = id(self) if can_change_unseen and not _weights(self) else None
        likeness = repr((self._origin.construction, state.structure(self), settings, self._frozen, own))
        self._number = _numbers.setdefault(likeness, len(_numbers))


def is_transformed() -> bool:
    """Return whether forward-mode gradients, `torch.func` or `torch.jit.trace` need to see the operators."""
    return bool(
        torch.autograd.forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


class _ReferenceForward(nn.Module):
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
    reference = _ReferenceForward(
        _find(lambda one: _handle(one) == number and len(_weights(one)) == len(fakes))
    )
    names = [name for name, _ in (*reference.named_parameters(), *reference.named_buffers())]
    with torch.no_grad():
        return torch.func.functional_call(reference, dict(zip(names, fakes, strict=True)), tuple(inputs))
