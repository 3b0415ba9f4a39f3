"""What a user asks of `run`, checked before anything is spent or written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evolve import config
from evolve.config import BudgetSettings, Settings
from evolve.errors import UsageError, read_text
from evolve.library import SHIPPED
from evolve.mutators import Prompts
from evolve.records import Problem, Setup
from evolve.source import fingerprint
from evolve.store import History

SETTINGS_FILE = "islands.yaml"
_DEFAULT_EVALS = 200


@dataclass(frozen=True)
class Request:
    problem: str | Path
    folder: Path | None = None
    settings: Path | Mapping[str, Any] | None = None
    seed_kernels: Sequence[Path] = ()
    device: str | None = None
    evals: int | None = None
    minutes: float | None = None
    usd: float | None = None

    def setup(self, earlier: Setup | None) -> tuple[Settings, Setup]:
        """Those named now, else those named before, else ./islands.yaml, else the last or the default."""
        found = Path(SETTINGS_FILE)
        if self.settings is None and earlier and (earlier.chosen or not found.is_file()):
            return config.validate(earlier.settings, "the campaign's settings"), earlier
        if isinstance(self.settings, Mapping):
            settings, base = config.validate(self.settings, "settings"), Path()
        else:
            path = self.settings or (found if found.is_file() else SHIPPED / SETTINGS_FILE)
            settings, base = config.read_settings(path), path.parent
        stored = settings.model_dump(mode="json", exclude_unset=True)
        return settings, Setup(stored, _checked_templates(settings, base), chosen=self.settings is not None)

    def budget(self, settings: Settings) -> BudgetSettings:
        flags = {"evals": self.evals, "minutes": self.minutes, "usd": self.usd}
        limits = settings.budget.model_dump() | {
            name: value for name, value in flags.items() if value is not None
        }
        if all(value is None for value in limits.values()):
            limits["evals"] = _DEFAULT_EVALS
        return config.validate({"budget": limits}, "").budget

    def device_for(self, folder: Path, problem: Problem, earlier: History | None) -> str | None:
        """A campaign keeps to its problem, and to its kind of device."""
        if earlier is None:
            return self.device
        if fingerprint(earlier.problem.source) != fingerprint(problem.source):
            same_name = earlier.problem.name == problem.name
            which = (
                f"an earlier version of {problem.name}"
                if same_name
                else f"the problem {earlier.problem.name}"
            )
            raise UsageError(f"{folder} holds a campaign for {which}; choose another folder with -o")
        kind = earlier.bench.device
        if self.device and self.device.partition(":")[0] in {"cpu", "cuda"} - {kind}:
            raise UsageError(
                f"the campaign in {folder} runs on {kind}; for {self.device}, choose another folder with -o"
            )
        return self.device or kind


def _checked_templates(settings: Settings, base: Path) -> dict[str, str]:
    groups = [settings.mutators, *(island.mutators or {} for island in settings.islands)]
    own = [(name, mutator) for group in groups for name, mutator in group.items() if mutator.prompt]
    paths = {mutator.prompt for _, mutator in own if mutator.prompt}
    templates = {path: read_text(base / Path(path).expanduser(), "prompt file") for path in sorted(paths)}
    for path, text in templates.items():
        if not text.strip():
            raise UsageError(f"the prompt file {path} is empty")
    for name, mutator in own:
        Prompts(templates).check(name, mutator)
    return templates
