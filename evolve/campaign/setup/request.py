"""Checks what a user asks of `run`, before anything is spent or written."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evolve import config
from evolve.campaign.reporting.winner_file import WINNER_FILE
from evolve.campaign.setup import limits, seeds
from evolve.campaign.setup.resolved_config import ResolvedConfig
from evolve.config import BudgetSettings
from evolve.core.errors import UsageError
from evolve.core.records import Bench, Problem, Setup
from evolve.fitness import is_other_kind
from evolve.problems import library
from evolve.problems.library import SHIPPED
from evolve.store import Store, run_dirs

SETTINGS_FILE = "islands.yaml"


@dataclass(frozen=True)
class RunSpec:
    """A request, with its files read and its defaults filled in."""

    problem: Problem
    folder: Path
    config: ResolvedConfig
    limits: BudgetSettings
    device: str | None
    given_seeds: Sequence[seeds.Seed] = ()
    default_seeds: Sequence[Path] = ()
    start_from: Path | None = None
    pilot: bool = False
    samples: bytes | None = field(default=None, repr=False)  # real values from recorded calls
    is_from_library: bool = False


@dataclass(frozen=True)
class RunRequest:
    """The arguments of `evolve run`, as the user gave them."""

    problem: str | Path
    folder: Path | None = None
    settings: Path | Mapping[str, Any] | None = None
    seed_kernels: Sequence[Path] = ()
    device: str | None = None
    limits: Mapping[str, float | None] = field(default_factory=dict)  # they override the settings' budget
    start_from: Path | None = None
    pilot: bool = False
    sibling: Setup | None = None  # of a campaign whose limits a new one takes over

    def resolve(self) -> RunSpec:
        """Read the files and fill in the defaults, or raise UsageError."""
        if self._names_a_campaign():
            return self._resolve_campaign(Path(self.problem))
        path = library.locate(self.problem)
        problem = library.read_problem(path)
        runs_in_place = path.name == "problem.py" and run_dirs.is_part(path.parent)
        folder = self.folder or (path.parent if runs_in_place else Path("runs", problem.name))
        device, earlier, samples = self.device, None, library.samples_beside(path)
        if Store.exists(folder):
            with Store.open(folder) as store:
                problem = _stored_problem(store, problem, "choose another folder with -o")
                device, earlier = self._device_for(folder, store.latest(Bench)), store.latest(Setup)
            samples = library.read_samples(folder)
        elif folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file, but a campaign needs a folder")
        elif (folder / WINNER_FILE).exists():
            raise UsageError(
                f"a new campaign would overwrite {folder / WINNER_FILE}; choose another folder with -o"
            )
        elif library.read_samples(folder) not in (None, samples):
            raise UsageError(
                f"{folder / library.SAMPLES_FILE} belongs to another problem; choose another folder with -o"
            )
        resolved, budget = self._settings_and_limits(folder, earlier, path.parent)
        self._refuse_self_reference(folder, resolved)
        if recording := resolved.recording():
            with Store.open(recording) as store:
                recorded = _stored_problem(store, problem, f"it cannot be replayed on {problem.name}")
            problem = problem if earlier else recorded
        given, beside = seeds.read(self.seed_kernels), library.seeds_beside(path)
        return RunSpec(
            problem,
            folder,
            resolved,
            budget,
            device,
            given,
            beside,
            self.start_from,
            self.pilot,
            samples,
            library.contains(path),
        )

    def _names_a_campaign(self) -> bool:
        path = Path(self.problem)
        is_a_problem = (path / "problem.py").is_file() or str(self.problem) in library.problems()
        return not is_a_problem and path.is_dir() and Store.exists(path)

    def _resolve_campaign(self, folder: Path) -> RunSpec:
        if self.folder and self.folder.resolve() != folder.resolve():
            raise UsageError(
                f"{folder} is a campaign, which goes on where it is; to start another from it, use --from"
            )
        with Store.open(folder) as store:
            problem, earlier = store.latest(Problem), store.latest(Setup)
            device = self._device_for(folder, store.latest(Bench))
        resolved, budget = self._settings_and_limits(folder, earlier, folder)
        self._refuse_self_reference(folder, resolved)
        given, samples = seeds.read(self.seed_kernels), library.read_samples(folder)
        return RunSpec(
            problem, folder, resolved, budget, device, given, (), self.start_from, self.pilot, samples
        )

    def _refuse_self_reference(self, folder: Path, resolved: ResolvedConfig) -> None:
        for other in (self.start_from, resolved.recording()):
            if other and other.resolve() == folder.resolve():
                raise UsageError(
                    f"the campaign in {folder} cannot start from or replay itself; "
                    "choose another folder with -o"
                )

    def _settings_and_limits(
        self, folder: Path, earlier: Setup | None, home: Path
    ) -> tuple[ResolvedConfig, BudgetSettings]:
        """Return the settings and the limits. `home` is the problem's folder."""
        resolved = self._choose_settings(folder, earlier)
        if not resolved.setup.chosen:
            _refuse_ambiguous_settings(
                resolved, [home, folder, Path(), *([home.parent] if run_dirs.is_part(home) else [])]
            )
        budget = limits.resolve(self.limits, resolved.settings, earlier or self.sibling)
        return resolved.with_setup(limits=limits.on_spending(budget)), budget

    def _choose_settings(self, folder: Path, earlier: Setup | None) -> ResolvedConfig:
        """Return the settings named now, else the campaign's own, else ./islands.yaml, else the defaults."""
        if self.settings is not None:
            return _read_settings(self.settings, folder, chosen=True)
        found = Path(SETTINGS_FILE)
        own = Path(os.path.relpath(folder.resolve() / earlier.file)) if earlier and earlier.file else None
        if earlier and own and own.is_file():
            if found.is_file() and own.samefile(found):
                return _read_settings(found, folder, chosen=earlier.chosen)
            _require_unchanged(own, earlier, folder)
        if earlier and (earlier.chosen or own or not found.is_file()):
            return ResolvedConfig.stored(earlier)
        if found.is_file():
            return _read_settings(found, folder, chosen=False)
        return ResolvedConfig.read(SHIPPED / SETTINGS_FILE, chosen=False)

    def _device_for(self, folder: Path, earlier: Bench) -> str:
        """Return the device to run on, which must be of the campaign's kind."""
        if is_other_kind(self.device, earlier.device):
            raise UsageError(
                f"the campaign in {folder} runs on {earlier.device}; "
                f"for {self.device}, choose another folder with -o"
            )
        return self.device or earlier.device


def _read_settings(given: Path | Mapping[str, Any], folder: Path, *, chosen: bool) -> ResolvedConfig:
    """Read settings, and note where their file lies, so that a later run can tell if it was edited."""
    resolved = ResolvedConfig.read(given, chosen=chosen)
    if isinstance(given, Mapping) or not given.is_file():
        return resolved
    return resolved.with_setup(file=os.path.relpath(given.resolve(), folder.resolve()))


def _require_unchanged(file: Path, earlier: Setup, folder: Path) -> None:
    """Raise UsageError if the settings file was edited since the campaign read it.

    It is not simply read again, because the campaign may be a stranger's, and settings run commands.
    """
    if config.for_storage(config.read_settings(file))[0] != earlier.settings:
        raise UsageError(
            f"{file} has changed since the campaign read it; to use it, add -c {shlex.quote(str(file))}, "
            f"or to go on with the campaign's own settings, -c {shlex.quote(str(folder))}"
        )


def _refuse_ambiguous_settings(resolved: ResolvedConfig, folders: Sequence[Path]) -> None:
    """Refuse to guess between the settings that would be used and a different file nearby.

    A file of defaults, as `init` writes it, asks for nothing.
    """
    harmless = (resolved.settings.model_dump(), config.read_settings(SHIPPED / SETTINGS_FILE).model_dump())
    for file in (folder / SETTINGS_FILE for folder in folders):
        if file.is_file() and config.read_settings(file).model_dump() not in harmless:
            raise UsageError(
                f"{file} differs from the settings that this run would use; to use it, add "
                f"-c {shlex.quote(str(file))}, or name other settings with -c"
            )


def _stored_problem(store: Store, problem: Problem, advice: str) -> Problem:
    stored = store.latest(Problem)
    if not library.is_same_problem(problem, stored):
        which = (
            f"an earlier version of {problem.name}"
            if stored.name == problem.name
            else f"the problem {stored.name}"
        )
        raise UsageError(f"{store.folder} holds a campaign for {which}; {advice}")
    return stored
