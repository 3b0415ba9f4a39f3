"""Reads the tensors that workloads keep in safetensors files, and makes recorded calls of them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from evolve.core.errors import UsageError, suggest
from evolve.core.limits import SAMPLES_BYTES
from evolve.intake.definitions.axes import Axes
from evolve.intake.definitions.schema import Definition, Operand, StoredInput, WorkloadRecord
from evolve.problems.recording.snapshots import TensorSnapshot
from evolve.problems.samples import Arguments, Blobs, SampledCall, Samples, encode_samples
from evolve.tensors import trees

_LFS_POINTER = b"version https://git-lfs"


def stored_calls(
    definition: Definition, workloads: Sequence[tuple[WorkloadRecord, Arguments]], path: Path
) -> tuple[Samples | None, list[str]]:
    """Return a call for each workload that has stored tensors, and any note. `path` is their file."""
    for whole in (True, False):
        calls, blobs = [], Blobs()
        for workload, arguments in workloads:
            if tensors := dict(_read_inputs(definition, workload, path)):
                snapshot = TensorSnapshot(list(tensors.values()), blobs, whole=whole)
                blobs |= snapshot.blobs
                stored = dict(zip(tensors, snapshot.tensors, strict=True))
                names = (name for name, operand in definition.inputs.items() if operand.shape is not None)
                calls.append(SampledCall(arguments, tuple(map(stored.get, names))))
        if not calls:
            return None, []
        if len(encode_samples(samples := Samples(calls, blobs))) <= SAMPLES_BYTES:
            return samples, [] if whole else ["Of large float tensors, only some rows fit in samples.pt."]
    raise UsageError(
        f"the tensors of {path} are over the limit of {SAMPLES_BYTES / 1e6:g} MB; leave out some workloads"
    )


def _read_inputs(
    definition: Definition, workload: WorkloadRecord, path: Path
) -> Iterator[tuple[str, torch.Tensor]]:
    sizes = Axes(definition).sizes(workload.axes)
    for name, given in workload.inputs.items():
        if isinstance(given, StoredInput):
            try:
                tensor = _read_tensor(_locate(given.path, path), given.tensor_key)
                _check_tensor(tensor, definition.inputs[name], sizes)
            except UsageError as error:
                raise UsageError(f"{name} of the workload {workload.uuid} cannot be read: {error}") from None
            yield name, tensor


def _locate(name: str, workloads: Path) -> Path:
    """Return a tensor file. Its name starts at the data set's root, which is a folder above `workloads`."""
    for folder in (*workloads.absolute().parents, Path()):
        if (folder / name).is_file():
            return folder / name
    raise UsageError(
        f"the tensor file {name} is missing; it was looked for from the folder of {workloads}, "
        "from those above it and from the working folder"
    )


def _read_tensor(file: Path, key: str) -> torch.Tensor:
    try:
        with file.open("rb") as opened:
            if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise UsageError(f"{file} is only a pointer of Git LFS; fetch it with `git lfs pull`")
        with safe_open(file, "pt") as tensors:
            if key not in (keys := tensors.keys()):
                raise UsageError(f"{file} has no tensor '{key}'; {suggest(key, keys)}")
            tensor: torch.Tensor = tensors.get_tensor(key)
            return tensor
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{file} is not a readable safetensors file: {error}") from None


def _check_tensor(tensor: torch.Tensor, operand: Operand, sizes: Mapping[str, int]) -> None:
    shape = [sizes[size] if size in sizes else int(size) for size in operand.shape or ()]
    if (found := trees.describe(tensor)) != (wanted := f"{operand.dtype}{shape}"):
        raise UsageError(f"it is {found}, but the definition makes it {wanted}")
