"""Finds and judges a run's seed kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evolve import library
from evolve.errors import UsageError, read_text
from evolve.fitness import Judge
from evolve.records import DeviceKind, Verdict
from evolve.source import DEVICE_BACKENDS, backend_of, fingerprint


@dataclass(frozen=True)
class Seed:
    name: str
    source: str

    def runs_on(self, device: DeviceKind) -> bool:
        return backend_of(self.source) in (*DEVICE_BACKENDS[device], "torch")


def read(paths: Sequence[Path]) -> list[Seed]:
    return [Seed(path.name, read_text(path, "seed kernel")) for path in paths]


def beside(problem: Path, device: DeviceKind) -> list[Seed]:
    return [seed for seed in read(library.seeds_beside(problem)) if seed.runs_on(device)]


def judged(seeds: Sequence[Seed], judge: Judge) -> list[tuple[Seed, Verdict]]:
    """A seed that fails stops the run, for everything would descend from it."""
    results = []
    for seed in {fingerprint(seed.source): seed for seed in seeds}.values():
        if not seed.runs_on(judge.bench.device):
            kind = backend_of(seed.source)
            raise UsageError(
                f"the seed {seed.name} is a {kind} kernel, which cannot be timed on {judge.bench.device}"
            )
        verdict = judge.evaluate(seed.source)
        if not verdict.ok:
            raise UsageError(f"the judge rejects the seed {seed.name}: {verdict.stage}: {verdict.reason}")
        results.append((seed, verdict))
    return results
