"""Finds and judges a run's seed kernels, an older campaign's elites among them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evolve.backends import backend_of
from evolve.campaign.state import CampaignState
from evolve.core.errors import UsageError, read_text
from evolve.core.records import Bench, DeviceKind, Inheritance, Precision, Problem, Stage, Verdict
from evolve.core.roles import Role
from evolve.core.source import digest, fingerprint
from evolve.fitness import Pool, SeedBaseline
from evolve.fitness.protocol import PassesUnder
from evolve.problems import library
from evolve.store import History, Store

_PRECISIONS: dict[Precision, str] = {
    "strict": "is the default",
    "tf32": "lets every kernel round its operands to TF32",
    "half": "lets every kernel round its operands to 16 bits",
    "kernelbench": "tries no hard inputs, and so lets unstable kernels win",
}
_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class Seed:
    """A kernel that a run starts from."""

    name: str
    source: str
    required: bool = True  # if it fails the run stops, since everything would descend from it
    inherited: bool = False  # from an older campaign, so gains are not measured against it

    def runs_on(self, device: DeviceKind) -> bool:
        """Return whether it can be timed on a kind of device."""
        return backend_of(self.source).runs_on(device)


def read(paths: Sequence[Path]) -> list[Seed]:
    """Read seed files."""
    return [Seed(path.name, read_text(path, "seed kernel")) for path in paths]


def by_default(paths: Sequence[Path], device: DeviceKind) -> list[Seed]:
    """Read the seeds beside a problem, leaving out those for another device."""
    usable = [(path, seed) for path, seed in zip(paths, read(paths), strict=True) if seed.runs_on(device)]
    return [replace(seed, required=not _is_extra(path, seed.source)) for path, seed in usable]


def _is_extra(path: Path, source: str) -> bool:
    """Return whether a run can do without it: it may not build here, or not suit these shapes."""
    return source.startswith(library.OPTIONAL_SEED) or (
        library.contains(path) and not backend_of(source).is_default
    )


def library_best(problem: str, bench: Bench) -> list[Seed]:
    """Return the best stored kernels of a library problem that suit this machine, and say so."""
    found = [
        Seed(f"the library's winner of showcase/{path.parent.name}", read_text(path, "kernel"), False, True)
        for path in library.stored_winners(problem, bench)
    ]
    if found:
        _log.warning(
            f"Starting from {' and '.join(seed.name for seed in found)}. "
            "To start from another kernel, pass --seed-kernel FILE."
        )
    return found


def stored(store: Store, history: History) -> list[Seed]:
    """Return a campaign's own seeds. None is required, since one may fail on other hardware."""
    return [Seed(seed.id, store.text(seed.source), False, seed.plan.added) for seed in history.seeds]


def inherit_from(folder: Path, problem: Problem) -> tuple[Inheritance, list[Seed]]:
    """Return an older campaign's statistics and lessons, and its elites if it is for the same problem."""
    with Store.open(folder) as store:
        old = CampaignState.as_stored(store)
        history = old.history
        tags, lessons = old.population.idea_stats.by_tag(), old.population.lessons.counts()
        inheritance = Inheritance(digest(store.created_at()), tags, lessons)
        if not library.is_same_problem(problem, history.problem):
            _log.warning(
                f"{folder} is for another problem, so its statistics are taken over, but no kernels."
            )
            return inheritance, []
        elites = [elite for elite in history.elites(history.bench.key) if elite.plan.role is not Role.SEED]
        name = folder.resolve().name
        return inheritance, [
            Seed(f"{elite.id} of the campaign {name}", old.source_of(elite.id), False, True)
            for elite in elites
        ]


def seed_baseline(state: CampaignState) -> SeedBaseline | None:
    """Return the seed that gains are measured against."""
    seed = state.history.seed()
    verdict = seed and state.history.verdict(seed.id)
    return _as_seed_baseline(state.source_of(seed.id), verdict) if seed and verdict else None


def _as_seed_baseline(source: str, verdict: Verdict) -> SeedBaseline:
    return SeedBaseline(source, verdict.timings + verdict.unlisted_timings)


async def judged(seeds: Sequence[Seed], pool: Pool, known: SeedBaseline | None) -> list[tuple[Seed, Verdict]]:
    """Judge seeds. The user's go first, since inherited ones are compared with those, or else `known`."""
    results: list[tuple[Seed, Verdict]] = []
    distinct = {fingerprint(seed.source): seed for seed in seeds}
    for seed in sorted(distinct.values(), key=lambda seed: seed.inherited):
        if not (fault := _obstacle(seed, pool)):
            held_to = (_fastest_own(results) or known) if seed.inherited else None
            verdict = await pool.evaluate(seed.source, None, held_to)
            results.append((seed, verdict))
            if not verdict.ok:
                fault = f"the judge rejects the seed {seed.name}: {verdict.stage}: {verdict.reason}"
                fault += await _advice(seed, verdict, pool) if seed.required else ""
        if fault and seed.required:
            raise UsageError(fault)
        if fault:
            _log.warning(f"Going on, though {fault}")
    return results


def _fastest_own(results: list[tuple[Seed, Verdict]]) -> SeedBaseline | None:
    own = [(seed, verdict) for seed, verdict in results if verdict.timings and not seed.inherited]
    if not own:
        return None
    seed, verdict = min(own, key=lambda pair: pair[1].time_us or 0)
    return _as_seed_baseline(seed.source, verdict)


async def _advice(seed: Seed, verdict: Verdict, pool: Pool) -> str:
    """Return advice on what would let a rejected seed pass, such as a looser precision."""
    advice = (
        ". If that size never occurs, narrow the range or give it a step" if verdict.at_unlisted_size else ""
    )
    if verdict.stage is Stage.VALUES:
        advice += ". If an input never has such values, list it in the problem's get_structured_inputs"
    if pool.bench.recorded_calls and verdict.stage in (Stage.SMOKE, Stage.SHAPES):
        advice += ". If it relies on a link between integer inputs, list them in get_recorded_inputs"
    if not verdict.tolerance_used:
        return advice
    settings = list(_PRECISIONS)
    has_float32 = any("float32" in shape.signature for shape in pool.bench.shapes)
    for setting in settings[settings.index(pool.bench.precision) + 1 :]:
        if (has_float32 or setting == "kernelbench") and await pool.ask(PassesUnder(seed.source, setting)):
            passing = f"`fitness: {{precision: {setting}}}`"
            return f"{advice}. It would pass with {passing}, which {_PRECISIONS[setting]}"
    return f"{advice}. No precision setting would pass it"


def _obstacle(seed: Seed, pool: Pool) -> str | None:
    backend, device = backend_of(seed.source).name, pool.bench.device
    if not seed.runs_on(device):
        return f"the seed {seed.name} is a {backend} kernel, which cannot be timed on {device}"
    try:
        pool.require(backend)
    except UsageError as error:
        return f"the seed {seed.name} cannot be built: {error}"
    return None
