"""Adds the kernel's guards and its custom op to the reference, to make an exported `ModelNew`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import nn

from evolve.runtime import building, side_effects, state
from evolve.runtime.bundle import ExportBundle, InitialState
from evolve.runtime.custom_op import CustomOp
from evolve.runtime.guards import bind
from evolve.runtime.routing import Router
from evolve.tensors import trees

# Models that are alike share an id, and so a compiled graph. Their weights tell them apart.
_graph_ids: dict[str, int] = {}
_models: "WeakSet[GuardedModel]" = WeakSet()
_owners: "WeakValueDictionary[tuple[int, ...], GuardedModel]" = WeakValueDictionary()


class GuardedModel(nn.Module):
    """The base of an exported `ModelNew`, which also extends the reference for its constructor and state."""

    _bundle: ClassVar[ExportBundle]
    _input_names: ClassVar[list[str]]
    _custom_op: ClassVar[CustomOp | None] = None

    def __init_subclass__(
        cls, bundle: ExportBundle | None = None, op_name: str = "", result: Any = ...
    ) -> None:
        """Attach the bundle. With no `result`, the outputs are not known ahead, so calls break a graph."""
        if bundle:
            cls._bundle = bundle
            cls._input_names = list(inspect.signature(bundle.problem.module.Model.forward).parameters)[1:]
            if result is not ...:
                cls._custom_op = CustomOp(
                    op_name,
                    result,
                    bundle.overwrites,
                    _run_op,
                    _run_on_fakes,
                    may_be_random=bundle.mentions_dropout,
                )

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        construction = bind(self._bundle.problem.module.Model.__init__, *arguments, **keywords)
        modes = building.modes(self, self._bundle.problem.text)
        self._as_constructed = InitialState(construction, state.structure(self), state.settings(self), modes)
        self._frozen = False
        self._reset_router()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_router": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)  # type: ignore[no-untyped-call]
        self._reset_router()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if "_graph_id" in vars(self) and f".{name}" in self._as_constructed.settings:
            self._assign_graph_id()

    def freeze(self, frozen: bool = True) -> "GuardedModel":
        """Declare that the weights and buffers no longer change, so that the kernel may keep copies of them.

        `load_state_dict`, `to` and writes that autograd sees are still followed; others need `refresh`.
        """
        self._frozen = frozen
        self._reset_router()
        return self

    def refresh(self) -> None:
        """Make the kernel read a frozen model's tensors, and any fixed inputs, again."""
        self._router.refresh()

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        """Run the kernel if such a call was judged, and otherwise the seed or the reference."""
        for name in self._input_names[len(inputs) :] if keywords else ():
            if name not in keywords:
                break
            inputs = (*inputs, keywords.pop(name))
        if not torch.compiler.is_compiling():
            return self._run(inputs, keywords)
        if keywords or self._needs_gradients(inputs) or side_effects.of_layers(self, frozen=self._frozen):
            return super().forward(*inputs, **keywords)
        if self._custom_op and not torch.is_autocast_enabled(self._bundle.machine.device):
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
        self._bundle.count("reference", reason)
        return super().forward(*inputs, **keywords)

    def _call_router(self, inputs: Sequence[Any]) -> Any:
        if torch.is_grad_enabled():
            with torch.no_grad():  # the kernel's own parameters must not start a graph
                return self._call_router(inputs)
        result = self._router.call(inputs)
        if self._bundle.overwrites:  # or autograd would go on trusting values that it has saved
            torch.autograd.graph.increment_version(self._bundle.written(inputs))
        return result

    def _needs_gradients(self, inputs: Sequence[Any]) -> bool:
        if not torch.is_grad_enabled():
            return False
        own = _weights(self) if self._parameters or self._buffers or self._modules else []
        return any(tensor.requires_grad for tensor in trees.tensor_list(inputs) + own)

    def _reset_router(self) -> None:
        """Give the model a new router, and let compiled graphs find it."""
        self._router = Router(self._bundle, self, self._as_constructed, frozen=self._frozen)
        self._assign_graph_id()
        _models.add(self)

    def _assign_graph_id(self) -> None:
        """Give the model the id that it shares with all models of equal structure and settings."""
        settings = state.settings(self)
        # With no weights, nothing tells equal models apart after a change that `__setattr__` cannot see.
        can_change_unseen = bool(self._modules) or any(isinstance(value, list) for value in settings.values())
        own = id(self) if can_change_unseen and not _weights(self) else None
        description = repr(
            (self._as_constructed.construction, state.structure(self), settings, self._frozen, own)
        )
        self._graph_id = _graph_ids.setdefault(description, len(_graph_ids))


def is_transformed() -> bool:
    """Return whether forward-mode gradients, `torch.func` or `torch.jit.trace` need to see the operators."""
    return bool(
        torch.autograd.forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


class _ReferenceForward(nn.Module):
    """Runs the reference's `forward` on an exported model's weights."""

    def __init__(self, model: GuardedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        return super(GuardedModel, self.model).forward(*inputs)


def _run_op(handle: int, inputs: Sequence[Any], given: Sequence[torch.Tensor]) -> Any:
    """Implement the custom op: find the model that owns these weights, and route the call."""
    key = (handle, *(weight.data_ptr() for weight in given))
    if (model := _owners.get(key)) is None or _identity(model) != key:
        model = _owners[key] = _find(lambda candidate: _identity(candidate) == key)
    with torch.no_grad():
        return model._router.call(inputs)


def _handle(model: GuardedModel) -> int:
    """Return the integer that stands for a model and its mode in a graph."""
    return 2 * model._graph_id + int(model.training)


def _weights(model: GuardedModel) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]


def _identity(model: GuardedModel) -> tuple[int, ...]:
    return (_handle(model), *(weight.data_ptr() for weight in _weights(model)))


def _find(test: Callable[[GuardedModel], bool]) -> GuardedModel:
    for model in filter(test, _models):
        return model
    raise RuntimeError("this graph calls an evolved kernel, whose model is gone or has other weights")


def _run_on_fakes(handle: int, inputs: Sequence[Any], fakes: Sequence[torch.Tensor]) -> Any:
    """Run the reference on fake tensors, to tell torch.compile the shapes of the results."""
    reference = _ReferenceForward(
        _find(lambda model: _handle(model) == handle and len(_weights(model)) == len(fakes))
    )
    names = [name for name, _ in (*reference.named_parameters(), *reference.named_buffers())]
    with torch.no_grad():
        return torch.func.functional_call(reference, dict(zip(names, fakes, strict=True)), tuple(inputs))
