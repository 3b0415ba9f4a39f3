"""Gathers what an export needs to know about its kernel."""

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from evolve.core.errors import UsageError, read_text
from evolve.core.records import Candidate, Idea, Verdict
from evolve.core.source import fingerprint
from evolve.experiments import studies
from evolve.export.function import PlainFunction
from evolve.problems import library
from evolve.store import Change, History, Store, changes, excerpt
from evolve.utils import processes


@dataclass(frozen=True)
class ExportedKernel:
    """A kernel to export, with its verdict, its lineage and the calls that were judged."""

    history: History
    candidate: Candidate
    verdict: Verdict  # under today's rules
    hardware: str  # that the verdict is from
    source: str
    lineage: list[tuple[Change, Idea]]
    seed: str | None  # the user's own
    function: PlainFunction | None
    patterns: list[str]  # as code, like `result`
    result: str | None
    notes: list[str]

    @classmethod
    def read(cls, folder: Path, id: str | None) -> Self:
        """Read a candidate, or else the best kernel, from a campaign. It is judged again if it must be."""
        with Store.open(folder) as store:
            history = excerpt(store, id)
            candidate = history.find_timed(id)
            source, seed = store.text(candidate.source), _users_seed(store, history)
            lineage = [(change, change.idea(store, history)) for change in changes(history, candidate.id)]
        verdict, hardware = _under_current_rules(folder, history, candidate)
        function = PlainFunction.wrapped_by(seed) if seed else None
        return cls(history, candidate, verdict, hardware, source, lineage, seed, function, **_survey(history))

    @property
    def name(self) -> str:
        """The problem's name, as a valid module name."""
        name = "_".join(re.findall(r"[a-z0-9]+", self.history.problem.name.lower()))
        return name if name[:1].isalpha() else f"kernel_{name}".rstrip("_")

    @property
    def overwrites(self) -> list[int]:
        """The positions of the inputs that the kernel writes to."""
        paths = (path for shape in self.history.bench.shapes for path in shape.overwrites)
        return sorted({int(re.findall(r"\d+", path)[0]) for path in paths})


def _under_current_rules(folder: Path, history: History, candidate: Candidate) -> tuple[Verdict, str]:
    """Return a passing verdict and its hardware. A kernel that has not met every rule is judged now."""
    if (verdict := history.current_verdict(candidate.id)) is None:
        try:
            history.on_recheck(recheck := studies.recheck(folder, candidate.id))
        except UsageError as error:
            raise UsageError(
                f"{candidate.id} has not met all of the judge's current rules, so it must be judged "
                f"before it is exported, and that fails here: {error}"
            ) from None
        verdict = recheck.verdict
    if fault := verdict.gaps if verdict.ok else f"{verdict.stage}: {verdict.reason}":
        raise UsageError(
            f"{candidate.id} is not exported, because it fails the judge's current rules: {fault}. "
            f"`evolve run {folder}` judges the other elites again, and goes on from those that pass"
        )
    is_own = verdict is history.verdict(candidate.id)
    return verdict, history.bench.hardware if is_own else history.rechecks[candidate.id].hardware


def _users_seed(store: Store, history: History) -> str | None:
    """Return the source of the user's own seed, preferring a plain function and then the fastest.

    A seed from the library or from another campaign is known to be right only where the winner is.
    """
    own = [seed for seed in history.seeds if not seed.plan.added and history.time_us(seed.id)]
    shipped = (path for problem in library.problems().values() for path in library.seeds_beside(problem))
    ours = {fingerprint(read_text(path, "seed kernel")) for path in shipped}
    sources = [
        store.text(seed.source)
        for seed in sorted(own, key=lambda seed: history.time_us(seed.id) or 0)
        if seed.id not in ours
    ]
    return max(sources, key=lambda source: bool(PlainFunction.wrapped_by(source)), default=None)


def _survey(history: History) -> dict[str, Any]:
    """Run `call_patterns.survey` on the problem, in a process of its own."""
    command, variables = processes.module_command("evolve.export.call_patterns")
    done = subprocess.run(
        [*command, history.bench.device],
        input=history.problem.source.encode(),
        capture_output=True,
        env=variables | {"PYTHONUTF8": "1"},
    )
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    found = json.loads(done.stdout) if done.stdout else {"error": last_line or f"status {done.returncode}"}
    if "error" in found:
        raise UsageError(f"cannot tell which calls were judged, as the problem fails here: {found['error']}")
    return dict(found)
