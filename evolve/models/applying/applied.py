"""`evolve.apply`."""

import logging
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Self

import torch
from torch import nn

from evolve.core.errors import UsageError
from evolve.models import winners
from evolve.models.applying.kernel import GraphForm, Kernel
from evolve.models.applying.patch import Forward, Patch
from evolve.models.manifest import Manifest
from evolve.models.reports import VERIFICATION_FILE, KernelTrial, Verification
from evolve.utils import documents

_log = logging.getLogger("evolve")


class Applied:
    """Kernels in a model. As a context manager, it takes them out on leaving."""

    def __init__(self, patch: Patch) -> None:
        self._patch = patch
        patch.put_on()

    @property
    def calls(self) -> dict[str, int]:
        """Those that reached each kernel. One that torch.compile traces counts only as it is compiled."""
        return {one.problem.name: one.calls for one in self._patch.kernels}

    @property
    def fallbacks(self) -> Counter[str]:
        """The calls that took the original path, by reason. Those within torch.compile are not counted."""
        return self._patch.fallbacks.copy()

    def undo(self) -> None:
        self._patch.take_off()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def apply(model: nn.Module, folder: str | PathLike[str]) -> Applied:
    """Put the kernels that `evolve verify` kept into a model. Its state dict stays as it is.

    Calls at shapes that were not judged, and calls that need gradients, take the original path.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"evolve.apply takes a torch.nn.Module, not a {type(model).__name__}")
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    if any(isinstance(one.__dict__.get("forward"), Forward) for one in model.modules()):
        raise UsageError("this model already has evolved kernels; call undo() on what evolve.apply returned")
    kernels = _verified(Path(folder))
    patch = Patch(model, kernels)
    if patch.missing:
        lack = f"the model has no {patch.missing[0]}"
        if len(patch.missing) == sum(len(one.problem.places) for one in kernels):
            raise UsageError(
                f"{lack}; pass the module that {folder} was made for, and not one around or in it"
            )
        _log.warning(f"Going on, though {lack}, and lacks {len(patch.missing) - 1} more places for kernels.")
    if not kernels:
        _log.warning(f"No kernel in {folder} makes the model faster, so it stays as it is.")
    return Applied(patch)


def _verified(folder: Path) -> list[Kernel]:
    problems = {one.name: one for one in Manifest.read(folder).problems}
    if not (folder / VERIFICATION_FILE).is_file():
        raise UsageError(
            f"the kernels in {folder} have not been tried in the model; run: evolve verify {folder}"
        )
    kernels = []
    for trial in documents.read(folder / VERIFICATION_FILE, Verification).kernels:
        if not trial.left_out and (winner := winners.read(folder, problems[trial.problem], trial.candidate)):
            kernels.append(Kernel(winner, in_graphs=_graph_form(trial, folder)))
    return kernels


def _graph_form(trial: KernelTrial, folder: Path) -> GraphForm | None:
    if trial.left_out_of_compile:
        return None
    if trial.traced_by in (None, torch.__version__):
        return "traced" if trial.traced_by else "opaque"
    _log.warning(
        f"{trial.problem} stays out of torch.compile, where it was tried with PyTorch {trial.traced_by}; "
        f"run: evolve verify {folder}"
    )
    return None
