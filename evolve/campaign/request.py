"""What a user asks of `run`, checked before anything is spent or written."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evolve import config, library, parts
from evolve.campaign import seeds
from evolve.campaign.choice import Choice
from evolve.campaign.hooks import WINNER_FILE
from evolve.config import BudgetSettings, Settings
from evolve.errors import UsageError
from evolve.fitness import is_other_kind
from evolve.library import SHIPPED
from evolve.records import Bench, Problem, Setup
from evolve.store import Store

SETTINGS_FILE = "islands.yaml"
_DEFAULT_EVALS = 200
_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class Order:
    """A request, with its files read and its defaults filled in."""

    problem: Problem
    folder: Path
    choice: Choice
    limits: BudgetSettings
    device: str | None
    given_seeds: Sequence[seeds.Seed] = ()
    default_seeds: Sequence[Path] = ()
    start_from: Path | None = None
    pilot: bool = False
    samples: bytes | None = field(default=None, repr=False)  # real values from recorded calls


@dataclass(frozen=True)
class Request:
    problem: str | Path
    folder: Path | None = None
    settings: Path | Mapping[str, Any] | None = None
    seed_kernels: Sequence[Path] = ()
    device: str | None = None
    limits: Mapping[str, float | None] = field(default_factory=dict)  # they override the settings' budget
    start_from: Path | None = None
    pilot: bool = False

    def order(self) -> Order:
        if self._names_a_campaign():
            return self._resumption(Path(self.problem))
        path = library.locate(self.problem)
        problem = library.read_problem(path)
        runs_in_place = path.name == "problem.py" and parts.is_part(path.parent)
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
        choice = self._choice(earlier)
        unused = path.with_name(SETTINGS_FILE)
        if not choice.setup.chosen and unused.is_file() and unused.resolve().parent != Path.cwd():
            _log.warning(f"{unused} is not in use. To use it, add: -c {unused}")
        self._require_others(folder, choice)
        if recording := choice.recording():
            with Store.open(recording) as store:
                recorded = _stored_problem(store, problem, f"it cannot be replayed on {problem.name}")
            problem = problem if earlier else recorded
        given, beside = seeds.read(self.seed_kernels), library.seeds_beside(path)
        return Order(
            problem,
            folder,
            choice,
            self._limits(choice.settings),
            device,
            given,
            beside,
            self.start_from,
            self.pilot,
            samples,
        )

    def _names_a_campaign(self) -> bool:
        path = Path(self.problem)
        is_a_problem = (path / "problem.py").is_file() or str(self.problem) in library.problems()
        return not is_a_problem and path.is_dir() and Store.exists(path)

    def _resumption(self, folder: Path) -> Order:
        if self.folder and self.folder.resolve() != folder.resolve():
            raise UsageError(
                f"{folder} is a campaign, which goes on where it is; to start another from it, use --from"
            )
        with Store.open(folder) as store:
            problem, choice = store.latest(Problem), self._choice(store.latest(Setup))
            device = self._device_for(folder, store.latest(Bench))
        self._require_others(folder, choice)
        limits, given = self._limits(choice.settings), seeds.read(self.seed_kernels)
        samples = library.read_samples(folder)
        return Order(problem, folder, choice, limits, device, given, (), self.start_from, self.pilot, samples)

    def _require_others(self, folder: Path, choice: Choice) -> None:
        for other in (self.start_from, choice.recording()):
            if other and other.resolve() == folder.resolve():
                raise UsageError(
                    f"the campaign in {folder} cannot draw on itself; choose another folder with -o"
                )

    def _choice(self, earlier: Setup | None) -> Choice:
        """Those named now, else those named before, else ./islands.yaml, else the last or the default."""
        found = Path(SETTINGS_FILE)
        if self.settings is not None:
            return Choice.read(self.settings)
        if earlier and (earlier.chosen or not found.is_file()):
            return Choice.stored(earlier)
        return Choice.read(found if found.is_file() else SHIPPED / SETTINGS_FILE, chosen=False)

    def _limits(self, settings: Settings) -> BudgetSettings:
        limits = settings.budget.model_dump(exclude_none=True)
        limits |= {name: value for name, value in self.limits.items() if value is not None}
        if limits.keys() <= {"speedup"}:  # a target may never be reached
            limits["evals"] = _DEFAULT_EVALS
        return config.validate({"budget": limits}, "").budget

    def _device_for(self, folder: Path, earlier: Bench) -> str:
        """A campaign keeps to its kind of device."""
        if is_other_kind(self.device, earlier.device):
            raise UsageError(
                f"the campaign in {folder} runs on {earlier.device}; "
                f"for {self.device}, choose another folder with -o"
            )
        return self.device or earlier.device


def _stored_problem(store: Store, problem: Problem, advice: str) -> Problem:
    stored = store.latest(Problem)
    if not library.stands_for(problem, stored):
        which = (
            f"an earlier version of {problem.name}"
            if stored.name == problem.name
            else f"the problem {stored.name}"
        )
        raise UsageError(f"{store.folder} holds a campaign for {which}; {advice}")
    return stored
