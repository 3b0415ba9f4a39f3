"""What an exported `ModelNew` adds to the reference."""

import inspect
from collections.abc import Sequence
from itertools import count
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import nn

from evolve.export.carried.custom_op import CustomOp
from evolve.export.carried.layouts import bind
from evolve.export.carried.routing import Kit, Router
from evolve.fitness import trees, weights

NO_BACKWARD = "this evolved kernel has no backward pass; use the original code wherever gradients are needed"
_models: "WeakValueDictionary[int, Guarded]" = WeakValueDictionary()
_numbers = count()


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
        self._construction = bind(self._kit.problem.module.Model.__init__, *arguments, **keywords)
        self._enlist(None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_router": self._router.judged_modes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._enlist(state["_router"])

    def refresh(self) -> None:
        """Call this after changing a weight through `.data`, or a tensor that is a plain attribute."""
        self._router.refresh()

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        if not (keywords or torch.compiler.is_compiling() or self._may_need_gradients(inputs)):
            return self._router.call(inputs)
        for name in self._input_names[len(inputs) :]:
            if name not in keywords:
                break
            inputs = (*inputs, keywords.pop(name))
        if torch.compiler.is_compiling():
            if self._custom_op and not keywords and not self._needing_gradients(inputs):
                return self._custom_op.call(self._number, inputs, [*self.parameters(), *self.buffers()])
            return torch.compiler.disable(self._run)(inputs, keywords)
        return self._run(inputs, keywords)

    def _run(self, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():
            if not keywords:
                return self._router.call(inputs)
            self._kit.count("reference", "these keyword arguments were not judged")
            return super().forward(*inputs, **keywords)
        written = trees.tensors([inputs[at] for at in self._kit.overwrites if at < len(inputs)], "")
        if any(one.requires_grad for one in written.values()):
            raise RuntimeError(NO_BACKWARD)
        with torch.no_grad():
            result = self._run(inputs, keywords)
        if needing := self._needing_gradients([*inputs, keywords]):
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

    def _enlist(self, judged_modes: list[bool] | None) -> None:
        self._router = Router(self._kit, self, self._construction, judged_modes)
        self._number = next(_numbers)
        _models[self._number] = self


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


def _run(number: int, inputs: Sequence[Any], _: Sequence[torch.Tensor]) -> Any:
    with torch.no_grad():
        return _models[number]._router.call(inputs)


def _run_on_fakes(number: int, inputs: Sequence[Any], fakes: Sequence[torch.Tensor]) -> Any:
    """The reference tells torch.compile the shapes of the results."""
    reference = _Reference(_models[number])
    names = [name for name, _ in (*reference.named_parameters(), *reference.named_buffers())]
    with torch.no_grad():
        return torch.func.functional_call(reference, dict(zip(names, fakes, strict=True)), tuple(inputs))
