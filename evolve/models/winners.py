"""Reads the kernels that a model's campaigns have found."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from evolve.core.errors import UsageError
from evolve.core.records import Bench
from evolve.core.source import fingerprint
from evolve.models.manifest import Bottleneck, Manifest
from evolve.store import Store, excerpt

_MAX_RUNNERS_UP = 3


@dataclass(frozen=True)
class Winner:
    """A kernel for one of a model's problems."""

    problem: Bottleneck
    id: str
    source: str
    bench: Bench
    saved_us: float  # in one pass, by the judge's times
    runners_up: tuple["Winner", ...] = ()  # elites of other structures, which may be cheaper to launch


def read(folder: Path, problem: Bottleneck, id: str | None = None) -> Winner | None:
    """Return a problem's kernel by its id, or else the best with its runners-up, or None if there is none."""
    if id is None and not Store.exists(folder / problem.name):
        return None
    with Store.open(folder / problem.name) as store:
        history = excerpt(store, id)
        if not (candidate := history.find_candidate(id) if id else history.best()):
            return None
        if id is None and (verdict := history.current_verdict(candidate.id)) and not verdict.ok:
            return None
        elites = {
            elite.structure: elite for elite in reversed([] if id else history.elites(history.bench.key))
        }
        elites.pop(candidate.structure, None)
        others = sorted(elites.values(), key=lambda elite: history.time_us(elite.id) or 0)[:_MAX_RUNNERS_UP]
        sources = {kernel.id: store.text(kernel.source) for kernel in (candidate, *others)}
    if fingerprint(history.problem.source) != problem.problem:
        raise UsageError(
            f"the campaign in {folder / problem.name} is not for the problem that was extracted, so its "
            "kernels may not fit the model; only comments and docstrings of problem.py may be edited"
        )
    speedups = {
        kernel_id: verdict.speedup for kernel_id in sources if (verdict := history.latest_verdict(kernel_id))
    }
    best, *rest = (
        Winner(problem, kernel_id, source, history.bench, problem.saved_us(speedups.get(kernel_id)))
        for kernel_id, source in sources.items()
    )
    return replace(best, runners_up=tuple(rest))


def read_all(folder: Path, manifest: Manifest) -> list[Winner]:
    """Return the best kernel of each problem that has one."""
    return [winner for problem in manifest.problems if (winner := read(folder, problem))]


def predicted_speedup(manifest: Manifest, savings: Iterable[float]) -> float:
    """Return the model's speed-up if each pass saves these times, by Amdahl's law."""
    return manifest.time_us / (manifest.time_us - sum(savings))
