"""Loads a problem file, and makes its shapes, its inputs and its models."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evolve.core.errors import UsageError
from evolve.problems import user_code
from evolve.problems.samples import SampledCall, Samples
from evolve.problems.shapes import Ranges, ShapeSpec
from evolve.tensors import trees, weights
from evolve.tensors.seeding import seeded
from evolve.tensors.strides import laid_out_like

FILE_NAME = "problem.py"
FUNCTIONAL_DROPOUTS = (
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
)


class LoadedProblem:
    """A problem file that has been run, and the device that its tensors are made on."""

    def __init__(
        self,
        source: str,
        folder: Path,
        device: torch.device,
        kind: str | None = None,
        samples: Samples | None = None,
    ) -> None:
        """Run the file. `kind` is the device type to ask `get_shapes` for, if it is not that of `device`."""
        self.device = device
        self.samples = samples
        kind = kind or device.type
        _switch_off_functional_dropout()
        self._module = user_code.load(source, folder / FILE_NAME)
        self.model_class: type[nn.Module] = self._module.Model
        entries = self._module.get_shapes(kind) if hasattr(self._module, "get_shapes") else [{}]
        self._constructor_keys = _parameters(self._module.get_init_inputs)
        defaults = _parameters(self._module.get_inputs) | self._constructor_keys
        self.shapes = [ShapeSpec.read(index, entry, defaults) for index, entry in enumerate(entries)]
        if not any(shape.weight for shape in self.shapes):
            raise UsageError(f"get_shapes('{kind}') returns no shape with a weight above 0")
        declared = self._module.get_ranges(kind) if hasattr(self._module, "get_ranges") else {}
        self.ranges = Ranges(declared, self.shapes, defaults)
        # The positions of the inputs whose values come from recorded calls alone.
        self.recorded = self._positions("get_recorded_inputs")
        # Those of the inputs that keep their values for as long as a model lives, such as weights.
        self.fixed = self._positions("get_fixed_inputs")
        if both := set(self.fixed) & set(self.recorded):
            raise UsageError(f"get_fixed_inputs and get_recorded_inputs both list {min(both)}")
        # What kernels may rely on in each input or weight that the judge leaves alone, in words that follow
        # its name.
        self.declarations = self._structured() | dict.fromkeys(
            self.recorded, "is as in the recorded calls, and linked to the others that are"
        )

    def needs_new_model(self, shape: ShapeSpec) -> bool:
        """Return whether the constructor takes any of a shape's changed sizes."""
        return not self._constructor_keys.keys().isdisjoint(shape.sizes)

    def inputs(self, shape: ShapeSpec, seed: int, call: SampledCall | None = None) -> list[Any]:
        """Return random inputs for a shape, or the inputs of a recorded `call` at that shape."""
        values = self._draw(self._module.get_inputs, shape, seed)
        if not isinstance(values, list | tuple):
            raise UsageError(f"get_inputs must return a list of arguments, not a {type(values).__name__}")
        drawn = trees.map_tensors(lambda tensor: self._convert(tensor.detach(), shape), list(values))
        if call:
            return self._with_values_of(call, drawn)
        if self.recorded and self.samples and (calls := self.samples.at(shape.arguments)):
            real = self._with_values_of(calls[seed % len(calls)], drawn)
            return [real[at] if at in self.recorded else value for at, value in enumerate(drawn)]
        return drawn

    def init_inputs(self, shape: ShapeSpec) -> list[Any]:
        """Return the constructor's arguments for a shape."""
        return list(self._draw(self._module.get_init_inputs, shape, weights.CONSTRUCTOR_SEED))

    def build(self, model_class: type[nn.Module], shape: ShapeSpec) -> nn.Module:
        """Construct a model with a fixed seed, on the device, with dropout off."""
        arguments = self.init_inputs(shape)
        with seeded(weights.CONSTRUCTOR_SEED, self.device):
            model = model_class(*arguments)
        if not isinstance(model, nn.Module):
            raise TypeError(f"{model_class.__name__} must be a torch.nn.Module")
        weights.convert(model, self.device, shape.arguments.get("dtype"))
        weights.switch_off_dropout(model)
        return model

    def with_fixed(self, inputs: list[Any], earlier: list[Any]) -> list[Any]:
        """Return the inputs of a call, with the fixed ones of an earlier call in place of its own."""
        fixed = {position % len(inputs) for position in self.fixed}
        return [earlier[at] if at in fixed else value for at, value in enumerate(inputs)]

    def _positions(self, function: str) -> list[int]:
        """Return the positions that a function of the problem lists."""
        listed: Any = getattr(self._module, function, list)()
        if not isinstance(listed, list | tuple | dict) or any(type(item) is not int for item in listed):
            raise UsageError(f"{function} must return positions such as [2, 3], not {listed!r}")
        return list(listed)

    def _structured(self) -> dict[int | str, str]:
        """Return the words for each input's position and each weight's name in `get_structured_inputs`."""
        listed: Any = getattr(self._module, "get_structured_inputs", list)()
        if not isinstance(listed, list | tuple | dict) or any(type(key) not in (int, str) for key in listed):
            raise UsageError(
                f"get_structured_inputs must return positions such as [2, 3] or names, not {listed!r}"
            )
        return {
            key: ("is as get_inputs draws it" if isinstance(key, int) else "is as the constructor makes it")
            + (f": {listed[key]}" if isinstance(listed, dict) and listed[key] else "")
            for key in listed
        }

    def _with_values_of(self, call: SampledCall, drawn: list[Any]) -> list[Any]:
        assert self.samples
        stored, blobs, tensors = iter(call.tensors), self.samples.blobs, trees.tensor_list(drawn)
        if len(tensors) != len(call.tensors) or any(
            kept and trees.describe(tensor) != f"{kept.dtype}{list(kept.shape)}"
            for tensor, kept in zip(tensors, call.tensors, strict=True)
        ):
            raise UsageError(
                "get_inputs no longer makes tensors of the shapes and dtypes that were recorded; "
                "record the calls again, or delete samples.pt to go on with drawn values alone"
            )

        def real(like: torch.Tensor) -> torch.Tensor:
            return laid_out_like(like, kept.restore(blobs, self.device)) if (kept := next(stored)) else like

        return trees.map_tensors(real, drawn)

    def _convert(self, tensor: torch.Tensor, shape: ShapeSpec) -> torch.Tensor:
        return laid_out_like(tensor, weights.converted(tensor, self.device, shape.arguments.get("dtype")))

    def _draw(self, function: Callable[..., Any], shape: ShapeSpec, seed: int) -> Any:
        arguments = {name: value for name, value in shape.arguments.items() if name in _parameters(function)}
        try:
            with seeded(seed, self.device), self.device:  # a GPU draws a thousand times faster
                return function(**arguments)
        except (RuntimeError, TypeError):  # it mixes in CPU tensors, a CPU generator or NumPy
            with seeded(seed, self.device):
                return function(**arguments)


def _switch_off_functional_dropout() -> None:
    """Disable dropout in this process, in layers too, because no answer could match its random masks."""
    for name in FUNCTIONAL_DROPOUTS:
        setattr(nn.functional, name, lambda input, *_, **__: input)


def _parameters(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the default of each of a function's parameters."""
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
