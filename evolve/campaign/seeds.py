"""Finds and judges a run's seed kernels, an older campaign's elites among them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evolve import library
from evolve.campaign.state import State
from evolve.errors import UsageError, read_text
from evolve.fitness import Pool
from evolve.records import SEED, DeviceKind, Inheritance, Problem, Verdict
from evolve.source import DEVICE_BACKENDS, backend_of, digest, fingerprint
from evolve.store import History, Store

_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class Seed:
    name: str
    source: str
    required: bool = True  # if it fails the run stops, for everything would descend from it

    def runs_on(self, device: DeviceKind) -> bool:
        return backend_of(self.source) in (*DEVICE_BACKENDS[device], "torch")


def read(paths: Sequence[Path]) -> list[Seed]:
    return [Seed(path.name, read_text(path, "seed kernel")) for path in paths]


def by_default(paths: Sequence[Path], device: DeviceKind) -> list[Seed]:
    """Those beside a problem. The library's CUDA seeds are extras, for not every machine can build them."""
    usable = [(path, seed) for path, seed in zip(paths, read(paths), strict=True) if seed.runs_on(device)]
    return [
        replace(seed, required=backend_of(seed.source) != "cuda" or not library.holds(path))
        for path, seed in usable
    ]


def stored(store: Store, history: History) -> list[Seed]:
    """A campaign's own. It can go on without one that fails on other hardware."""
    return [Seed(seed.id, store.text(seed.source), required=False) for seed in history.seeds]


def legacy(folder: Path, problem: Problem) -> tuple[Inheritance, list[Seed]]:
    """What an older campaign learnt about tags, and its elites if it is for the same problem."""
    with Store.open(folder) as store:
        old = State.as_stored(store)
        history = old.history
        inheritance = Inheritance(digest(store.created_at()), old.population.ledger.by_tag())
        if not library.stands_for(problem, history.problem):
            _log.warning(
                f"{folder} is for another problem, so its statistics are taken over, but no kernels."
            )
            return inheritance, []
        elites = [one for one in history.elites(history.bench.key) if one.plan.mutator != SEED]
        name = folder.resolve().name
        return inheritance, [
            Seed(f"{one.id} of the campaign {name}", old.source_of(one.id), False) for one in elites
        ]


async def judged(seeds: Sequence[Seed], pool: Pool) -> list[tuple[Seed, Verdict]]:
    results = []
    for seed in {fingerprint(seed.source): seed for seed in seeds}.values():
        if not (fault := _obstacle(seed, pool)):
            verdict = await pool.evaluate(seed.source)
            results.append((seed, verdict))
            if not verdict.ok:
                fault = f"the judge rejects the seed {seed.name}: {verdict.stage}: {verdict.reason}"
        if fault and seed.required:
            raise UsageError(fault)
        if fault:
            _log.warning(f"Going on, though {fault}")
    return results


def _obstacle(seed: Seed, pool: Pool) -> str | None:
    backend, device = backend_of(seed.source), pool.bench.device
    if not seed.runs_on(device):
        return f"the seed {seed.name} is a {backend} kernel, which cannot be timed on {device}"
    try:
        pool.require(backend)
    except UsageError as error:
        return f"the seed {seed.name} cannot be built: {error}"
    return None
