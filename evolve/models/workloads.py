"""Loads a model, with a way to run it on fresh inputs."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from evolve.core.errors import UsageError, suggest
from evolve.models import hub, subjects
from evolve.models.manifest import Subject
from evolve.problems import library
from evolve.problems.loading import LoadedProblem
from evolve.tensors import trees, weights
from evolve.tensors.seeding import seeded


@dataclass(frozen=True)
class Workload:
    """A loaded model, with either a way to draw its inputs or a driver that runs it."""

    model: nn.Module
    device: torch.device
    draw: Callable[[int], list[Any]] | None = None  # the arguments of one call, for a seed
    driver: Callable[[nn.Module], Any] | None = None  # the user's code that runs the model
    tokens: int | None = None

    def prepared(self, seed: int) -> Callable[[], Any]:
        """Return a function that runs one pass. The same seed always gives the same pass."""
        if self.draw:
            inputs = self.draw(seed)
            return lambda: self.model(*inputs)
        return partial(self._drive, seed)

    def _drive(self, seed: int) -> Any:
        assert self.driver
        with seeded(seed, self.device):
            return self.driver(self.model)


def load(subject: Subject, device: torch.device, scratch: Path) -> Workload:
    """Return the workload that a subject describes. Random weights are the same each time."""
    dtype = subject.dtype and getattr(torch, subject.dtype)
    with seeded(weights.CONSTRUCTOR_SEED, device):
        if subject.kind in ("hub", "folder"):
            model, driver, tokens = hub.load(subject, device)
            return Workload(model, device, driver=driver, tokens=tokens)
        path = subjects.examples()[subject.location] if subject.kind == "example" else Path(subject.location)
        root = next(folder for folder in path.resolve().parents if not (folder / "__init__.py").is_file())
        sys.path[:0] = [str(root)]
        sys.path += [str(path.resolve().parent), str(Path.cwd())]
        if subject.member is None:
            return _from_problem(path, subject.inputs, dtype, device, scratch)
        member = _member(_import_file(path.resolve(), root), subject.member)
        if inspect.isclass(member):
            return _from_class(member, subject.inputs, dtype, device)
        if subject.inputs:
            raise UsageError(f"{subject.member} drives the model itself, so it takes no --input")
        return _from_function(member, dtype, device)


def _from_problem(
    path: Path, inputs: Sequence[str], dtype: Any, device: torch.device, scratch: Path
) -> Workload:
    try:
        source = library.read_problem(path).source
    except UsageError as error:
        raise UsageError(
            f"{error}. If it is not a problem file, name a class or a function: {path}:NAME"
        ) from None
    problem = LoadedProblem(source, scratch, device)
    shape = max(problem.shapes, key=lambda shape: shape.weight)
    shape = shape.resized({"dtype": dtype}) if dtype else shape
    model = problem.build(problem.model_class, shape).eval()
    if not inputs:
        return Workload(model, device, partial(problem.inputs, shape))
    default_dtypes = [tensor.dtype for tensor in trees.tensors(problem.inputs(shape, 0), "").values()]
    return Workload(model, device, _input_sampler(model, inputs, default_dtypes, device))


def _from_class(model_class: type, inputs: Sequence[str], dtype: Any, device: torch.device) -> Workload:
    if not issubclass(model_class, nn.Module):
        raise UsageError(f"{model_class.__name__} is not a torch.nn.Module")
    if not inputs:
        raise UsageError(f"{model_class.__name__} needs the shape of each input, such as --input 8x512")
    with device:
        model = model_class()
    weights.convert(model, device, dtype)
    first = next((module for module in model.modules() if list(module.parameters(recurse=False))), None)
    default_dtypes = [torch.int64] if isinstance(first, nn.Embedding) else []
    return Workload(model.eval(), device, _input_sampler(model, inputs, default_dtypes, device))


def _from_function(function: Callable[..., Any], dtype: Any, device: torch.device) -> Workload:
    match function(device) if inspect.signature(function).parameters else function():
        case [nn.Module() as model, driver] if callable(driver):
            if dtype:
                weights.convert(model, device, dtype)
            if other_devices := {parameter.device.type for parameter in model.parameters()} - {device.type}:
                raise UsageError(f"the model is on {min(other_devices)}, but the device is {device}")
            return Workload(model, device, driver=driver)
    raise UsageError(f"{function.__name__} must return a model, and a function that takes it and runs it")


def _input_sampler(
    model: nn.Module, inputs: Sequence[str], default_dtypes: Sequence[torch.dtype], device: torch.device
) -> Callable[[int], list[Any]]:
    """Return a function that draws the inputs for a seed. Integers are tokens of the first embedding."""
    float_dtypes = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
    vocabularies = (module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding))
    float_dtype, vocabulary_size = next(float_dtypes, torch.float32), next(vocabularies, 2)

    def draw_input(index: int, text: str) -> torch.Tensor:
        shape, name = subjects.parse_input(text)
        default = default_dtypes[index] if index < len(default_dtypes) else float_dtype
        dtype = getattr(torch, name) if name else default
        if dtype.is_floating_point:
            return torch.randn(shape, dtype=dtype, device=device)
        return torch.randint(2 if dtype == torch.bool else vocabulary_size, shape, dtype=dtype, device=device)

    def draw(seed: int) -> list[Any]:
        with seeded(seed, device):
            return [draw_input(*pair) for pair in enumerate(inputs)]

    return draw


def _import_file(path: Path, root: Path) -> ModuleType:
    """Import a file, as a part of its package if it lies in one."""
    if path.parent != root:
        return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
    spec = importlib.util.spec_from_file_location(f"_evolve_{path.stem}", path)
    if not (spec and spec.loader):
        raise UsageError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _member(module: ModuleType, name: str) -> Any:
    known = {
        key: value for key, value in vars(module).items() if callable(value) and not key.startswith("__")
    }
    if name not in known:
        raise UsageError(f"{module.__file__} has no class or function '{name}'; {suggest(name, known)}")
    return known[name]
