"""A campaign's settings with the files that they name, read and checked."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from evolve import config
from evolve.config import Settings, is_plug_in
from evolve.core.errors import UsageError, read_text
from evolve.core.records import Setup
from evolve.core.source import static_fault
from evolve.mutators import PromptRenderer
from evolve.store import Store
from evolve.utils.plugins import Plugins

_LONGEST_NOTES = 100_000  # characters; they are paid for in every prompt
_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class ResolvedConfig:
    """Settings, with the record that stores them and the files that they name."""

    settings: Settings
    setup: Setup
    base: Path  # the folder that its paths start from

    @classmethod
    def read(cls, given: Path | Mapping[str, Any], *, chosen: bool = True) -> Self:
        """Read settings from a mapping, a file, or the folder of a campaign that has stored them."""
        if isinstance(given, Mapping):
            settings, base = config.validate(given, "settings"), Path()
        elif Store.exists(given):
            with Store.open(given) as store:
                return cls.stored(replace(store.latest(Setup), chosen=True, file=None))
        else:
            settings, base = config.read_settings(given), given.parent
        stored, withheld = config.for_storage(settings)
        setup = Setup(
            stored,
            _templates(settings, base),
            chosen,
            _notes(settings, base),
            withheld,
            _baselines(settings, base),
        )
        return cls(settings, setup, base)

    @classmethod
    def stored(cls, setup: Setup) -> Self:
        """Return the settings that a campaign stored, or raise UsageError if some were withheld."""
        if setup.withheld:
            raise UsageError(
                f"a campaign does not store {' or '.join(setup.withheld)}; give its settings again with -c"
            )
        warn_of_edits(setup)
        return cls(config.validate(setup.settings, "the campaign's settings"), setup, Path())

    def changed(self, changes: Mapping[str, Any], templates: dict[str, str]) -> Self:
        """Return a copy with some settings changed, with other templates, and with no baselines."""
        settings = config.validate({**self.settings.model_dump(exclude_unset=True), **changes}, "settings")
        stored, withheld = config.for_storage(settings)
        setup = Setup(stored, templates, self.setup.chosen, self.setup.notes, withheld)
        return replace(self, settings=settings, setup=setup)

    def with_setup(self, **changes: Any) -> Self:
        """Return a copy with some fields of its stored record changed."""
        return replace(self, setup=replace(self.setup, **changes))

    def plugins(self) -> Plugins:
        """Import every Python mutator and selector now, so that none fails to load in mid-run."""
        plugins = Plugins(self.base)
        for island in self.settings.islands:
            references = [
                island.selection,
                *(mutator.python for mutator in self.settings.mutators_of(island).values()),
            ]
            for reference in references:
                if reference and is_plug_in(reference):
                    plugins.load(reference)
        return plugins

    def recording(self) -> Path | None:
        """Return the folder of the campaign to replay, if there is one."""
        folders = [
            self.base / Path(llm.campaign).expanduser() for llm in self.settings.llm.values() if llm.campaign
        ]
        if len(folders) > 1:
            raise UsageError("only one llm may have provider: replay")
        return folders[0] if folders else None


def warn_of_edits(setup: Setup) -> None:
    """Warn of each template whose file has changed, since prompts come from the campaign's copy."""
    for name, stored in setup.templates.items():
        with suppress(UsageError):
            if Path(name).is_file() and read_text(Path(name), "prompt file") != stored:
                _log.warning(f"{name} differs from the campaign's copy; `evolve run -c SETTINGS` loads it.")


def read_nonempty(path: Path, what: str) -> str:
    """Read a user's text file, and refuse one that is empty."""
    text = read_text(path, what)
    if not text.strip():
        raise UsageError(f"the {what} {path} is empty")
    return text


def _templates(settings: Settings, base: Path) -> dict[str, str]:
    groups = [settings.mutators, *(island.mutators or {} for island in settings.islands)]
    own = [(name, mutator) for group in groups for name, mutator in group.items() if mutator.prompt]
    paths = {mutator.prompt for _, mutator in own if mutator.prompt}
    templates = {path: read_nonempty(base / Path(path).expanduser(), "prompt file") for path in sorted(paths)}
    for name, mutator in own:
        PromptRenderer(templates).check(name, mutator)
    return templates


def _notes(settings: Settings, base: Path) -> tuple[str, ...]:
    notes = tuple(read_nonempty(base / Path(path).expanduser(), "file of notes") for path in settings.notes)
    if (length := sum(map(len, notes))) > _LONGEST_NOTES:
        raise UsageError(
            f"the notes hold {length:,} characters, for every prompt; keep them under {_LONGEST_NOTES:,}"
        )
    return notes


def _baselines(settings: Settings, base: Path) -> dict[str, str]:
    return {name: _baseline(name, reference, base) for name, reference in settings.baselines.items()}


def _baseline(name: str, reference: str, base: Path) -> str:
    """Return the source of a baseline, which is a kernel file or a function.

    A vendor's package stays an import.
    """
    if reference.endswith(".py"):
        source = read_text(base / Path(reference).expanduser(), "baseline")
    else:
        from evolve.bundling import Function

        function = Function(reference, f"baseline {name}", base, bring=False)
        source = function.as_model("ModelNew", "*inputs", "*inputs")
    if fault := static_fault(source):
        raise UsageError(f"the baseline '{name}' cannot be used: {fault}")
    return source
