"""The contents of model.json, which describes a model's problems.

A new field needs a default, so that older files still load.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple, Self

from evolve.core.errors import UsageError
from evolve.core.records import DeviceKind
from evolve.fitness import is_other_kind, require_device_name
from evolve.store.run_dirs import MODEL_FILE, is_part
from evolve.utils import documents


@dataclass(frozen=True)
class Subject:
    """A model, and how to call it."""

    kind: Literal["example", "file", "hub", "folder"]
    location: str
    member: str | None = None  # of a file: a class, or a function that returns a model and its driver
    inputs: tuple[str, ...] = ()
    dtype: str | None = None
    generate: int | None = None
    random_weights: bool = False

    @property
    def name(self) -> str:
        """A short name, for the model's folder and for messages."""
        path = Path(self.location)
        if path.name == "problem.py":
            path = path.resolve().parent
        elif self.kind == "folder":
            path = path.resolve()
        stem = path.name.removesuffix(".py")
        return stem if self.member in (None, "Model") else f"{stem}-{self.member}"

    def is_missing(self, start: Path) -> bool:
        """Return whether the model's file or folder is gone. Its path is relative to `start`."""
        return self.kind in ("file", "folder") and not (start / self.location).resolve().exists()

    def moved(self, old: Path, new: Path) -> Self:
        """Return a copy whose path is relative to `new`, where this one's is relative to `old`."""
        if self.kind in ("example", "hub"):
            return self
        return replace(self, location=os.path.relpath((old / self.location).resolve(), new.resolve()))


class Layout(NamedTuple):
    """A tensor's dtype, shape, strides and alignment."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    lead: int = 0  # its offset, in elements, from a fully aligned address

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Place(NamedTuple):
    """Where a problem occurs in a model: a module's `forward`, or the calls to a function from there."""

    module: str
    kind: Literal["forward", "helper", "operator"]
    function: str = ""

    def __str__(self) -> str:
        return f"{self.module or 'the model'}{self.function and ': '}{self.function}"


@dataclass(frozen=True)
class Case:
    """One shape of a problem. The results are laid out as the model expects them."""

    inputs: tuple[Layout, ...]
    results: tuple[Layout, ...]
    calls: float  # in one pass


@dataclass(frozen=True)
class Bottleneck:
    """A part of a model that was extracted as a problem."""

    name: str  # of its folder
    operator: str | None  # the library's problem that computes the same
    program: str  # the hash of what it computes
    problem: str  # the fingerprint of its problem file
    cases: tuple[Case, ...]
    places: tuple[Place, ...]
    time_us: float  # in one pass, at those cases
    floor_us: float
    calls: float  # in one pass, at any shape
    seeds: tuple[str, ...]

    def saved_us(self, speedup: float | None) -> float:
        """Return the time that a kernel with this speed-up saves in one pass of the model."""
        return self.time_us * (1 - 1 / (speedup or 1))


@dataclass(frozen=True)
class Manifest:
    """A model, and the problems that were extracted from it."""

    subject: Subject  # its path is relative to the model's folder
    device: DeviceKind
    hardware: str
    time_us: float  # of one pass, on the device
    top: int  # the most problems that were asked for
    problems: tuple[Bottleneck, ...]

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Return the manifest in a model's folder."""
        if is_part(folder):
            raise UsageError(f"{folder} is only one problem; name the model's folder, which holds it")
        if not (folder / MODEL_FILE).is_file():
            raise UsageError(f"{folder} has no {MODEL_FILE}; `evolve optimize MODEL -o {folder}` makes one")
        return documents.read(folder / MODEL_FILE, cls)

    def write(self, folder: Path) -> None:
        """Write the manifest into a model's folder."""
        documents.write(folder / MODEL_FILE, self)

    def share_of(self, problem: Bottleneck) -> float:
        """Return the share of the model's time that a problem takes."""
        return problem.time_us / self.time_us

    def device_for(self, requested: str | None) -> str:
        """Return the device to use, which must be of the kind that the problems were extracted on."""
        require_device_name(requested)
        if is_other_kind(requested, self.device):
            raise UsageError(f"these problems were extracted on {self.device}, not on {requested}")
        return requested or self.device
