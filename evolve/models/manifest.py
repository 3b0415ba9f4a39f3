"""What a model's folder holds beside its campaigns. As in a campaign, a new field needs a default."""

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
        path = Path(self.location)
        if path.name == "problem.py":
            path = path.resolve().parent
        elif self.kind == "folder":
            path = path.resolve()
        stem = path.name.removesuffix(".py")
        return stem if self.member in (None, "Model") else f"{stem}-{self.member}"

    def is_lost(self, start: Path) -> bool:
        return self.kind in ("file", "folder") and not (start / self.location).resolve().exists()

    def moved(self, old: Path, new: Path) -> Self:
        """With its path starting from another folder."""
        if self.kind in ("example", "hub"):
            return self
        return replace(self, location=os.path.relpath((old / self.location).resolve(), new.resolve()))


class Layout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    lead: int = 0  # the elements by which it starts past an address that suits every load

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Place(NamedTuple):
    """A module's `forward`, or the calls of a function from there."""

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
    name: str  # of its folder
    operator: str | None  # of the library
    program: str  # the hash of what it computes
    problem: str  # the fingerprint of its problem file
    cases: tuple[Case, ...]
    places: tuple[Place, ...]
    time_us: float  # in one pass, at those cases
    floor_us: float
    calls: float  # in one pass, at any shape
    seeds: tuple[str, ...]

    def saved_us(self, speedup: float | None) -> float:
        """In one pass, by a kernel of that speed."""
        return self.time_us * (1 - 1 / (speedup or 1))


@dataclass(frozen=True)
class Manifest:
    subject: Subject  # its path starts from the folder
    device: DeviceKind
    hardware: str
    time_us: float  # of one pass, on the device
    top: int  # the most problems that were asked for
    problems: tuple[Bottleneck, ...]

    @classmethod
    def read(cls, folder: Path) -> Self:
        if is_part(folder):
            raise UsageError(f"{folder} is only one problem; name the model's folder, which holds it")
        if not (folder / MODEL_FILE).is_file():
            raise UsageError(f"{folder} has no {MODEL_FILE}; `evolve optimize MODEL -o {folder}` makes one")
        return documents.read(folder / MODEL_FILE, cls)

    def write(self, folder: Path) -> None:
        documents.write(folder / MODEL_FILE, self)

    def device_for(self, requested: str | None) -> str:
        require_device_name(requested)
        if is_other_kind(requested, self.device):
            raise UsageError(f"these problems were extracted on {self.device}, not on {requested}")
        return requested or self.device
