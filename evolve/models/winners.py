"""The kernels that a model's campaigns have found."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from evolve.core.errors import UsageError
from evolve.core.records import Bench
from evolve.core.source import fingerprint
from evolve.models.manifest import Bottleneck, Manifest
from evolve.store import Store, excerpt

_RUNNERS_UP = 3


@dataclass(frozen=True)
class Winner:
    problem: Bottleneck
    id: str
    source: str
    bench: Bench
    saved_us: float  # in one pass, by the judge's times
    runners_up: tuple["Winner", ...] = ()  # elites of other structures, which may be cheaper to launch


def read(folder: Path, problem: Bottleneck, id: str | None = None) -> Winner | None:
    """The best, if no id is given."""
    if id is None and not Store.exists(folder / problem.name):
        return None
    with Store.open(folder / problem.name) as store:
        history = excerpt(store, id)
        if not (candidate := history.find_candidate(id) if id else history.best()):
            return None
        if id is None and (verdict := history.current_verdict(candidate.id)) and not verdict.ok:
            return None
        elites = {one.structure: one for one in reversed([] if id else history.elites(history.bench.key))}
        elites.pop(candidate.structure, None)
        others = sorted(elites.values(), key=lambda one: history.time_us(one.id) or 0)[:_RUNNERS_UP]
        sources = {one.id: store.text(one.source) for one in (candidate, *others)}
    if fingerprint(history.problem.source) != problem.problem:
        raise UsageError(
            f"the campaign in {folder / problem.name} is not for the problem that was extracted, so its "
            "kernels may not fit the model; only comments and docstrings of problem.py may be edited"
        )
    speedups = {one: verdict.speedup for one in sources if (verdict := history.latest_verdict(one))}
    best, *rest = (
        Winner(problem, one, source, history.bench, problem.saved_us(speedups.get(one)))
        for one, source in sources.items()
    )
    return replace(best, runners_up=tuple(rest))


def of(folder: Path, manifest: Manifest) -> list[Winner]:
    return [winner for problem in manifest.problems if (winner := read(folder, problem))]


def predicted_speedup(manifest: Manifest, savings: Iterable[float]) -> float:
    """Amdahl's law."""
    return manifest.time_us / (manifest.time_us - sum(savings))
