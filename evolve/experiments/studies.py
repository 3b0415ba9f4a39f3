"""Measures a kernel again after the search: under today's rules, without each change, and as machine code."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from evolve.config import FitnessSettings
from evolve.core.errors import UsageError
from evolve.core.records import Ablation, Candidate, Recheck
from evolve.core.source import fingerprint, static_fault
from evolve.core.speedup import costliest_shape, machine_of, why_unsettled
from evolve.experiments.reversal import revert
from evolve.fitness import Judge, SeedBaseline, is_other_kind
from evolve.mutators import UnusableReply
from evolve.problems import library
from evolve.store import Change, History, Store, changes, excerpt
from evolve.store.database import FILE_NAME

_ANY_SLOWDOWN = 1e9
_log = logging.getLogger("evolve")


def ablate(folder: Path, id: str | None, device: str | None, *, again: bool) -> str:
    """Judge a kernel without each of its changes, store each result, and return the kernel's full id."""
    with _study(folder, id, device) as study:
        whole = study.subject
        for change in changes(study.history, whole.id)[1:]:
            if again or (whole.id, change.after) not in study.history.ablations:
                study.take_out(change)
        return whole.id


def recheck(folder: Path, id: str | None) -> Recheck:
    """Judge a kernel under all of today's rules, and store the verdict if the campaign can be written."""
    with _study(folder, id, None) as study:
        return study.recheck()


def disassemble(folder: Path, id: str | None, device: str | None, *, again: bool) -> tuple[str, str | None]:
    """Count a kernel's and the seed's instructions. Return its full id, and why that failed if it did."""
    with _study(folder, id, device) as study:
        try:
            for candidate in dict.fromkeys(filter(None, [study.subject, study.history.seed()])):
                if again or candidate.id not in study.history.disassemblies:
                    study.disassemble(candidate)
        except UsageError as error:
            if device:
                raise
            return study.subject.id, str(error)
        return study.subject.id, None


class _Study:
    """Measurements of one kernel of a stored campaign."""

    def __init__(
        self, store: Store, history: History, subject: Candidate, judge: Callable[[], Judge]
    ) -> None:
        self.history = history
        self.subject = subject
        self._store = store
        self._judge = judge

    def take_out(self, change: Change) -> None:
        """Judge the kernel without one change, and store the result."""
        assert change.before
        whole = self._source(self.subject.id)
        try:
            source = _without(self._source(change.before), self._source(change.after), whole)
        except UnusableReply as obstacle:
            with Store.open(self._store.folder, write=True) as store:
                return store.append(Ablation(self.subject.id, change.after, str(obstacle)))
        judge = self._judge()
        _log.info(f"Judging it without the step that gave {change.after} ({change.mutator})")
        verdict = judge.evaluate(source, seed=SeedBaseline(whole, ()))
        if verdict.ok and not verdict.seed_timings:
            raise UsageError(f"{self.subject.id} itself fails on {judge.bench.hardware}; see `evolve check`")
        if unsettled := why_unsettled(verdict):
            raise UsageError(f"without the step that gave {change.after}, {unsettled}; try again")
        with Store.open(self._store.folder, write=True) as store, store.transaction():
            text = store.put_text(source)
            return store.append(
                Ablation(self.subject.id, change.after, None, text, judge.bench.hardware, verdict)
            )

    def recheck(self) -> Recheck:
        """Judge a kernel under all of today's rules, and store the verdict if the campaign can be written."""
        judge, seed, judged_on = self._judge(), self.history.seed(), self.history.bench
        if machine_of(judge.bench)[:2] != machine_of(judged_on)[:2]:
            raise UsageError(f"it was made for {judged_on.hardware}, and this is {judge.bench.hardware}")
        _log.info(f"Judging {self.subject.id} under the current rules…")
        seed_baseline = SeedBaseline(self._source(seed.id), ()) if seed and seed is not self.subject else None
        verdict = judge.evaluate(self._source(self.subject.id), seed=seed_baseline)
        found = Recheck(self.subject.id, judge.bench.hardware, verdict)
        if all(os.access(path, os.W_OK) for path in (self._store.folder, self._store.folder / FILE_NAME)):
            with Store.open(self._store.folder, write=True) as store:
                store.append(found)
        return found

    def disassemble(self, candidate: Candidate) -> None:
        """Count a kernel's instructions at its most expensive shape, and store them."""
        verdict = self.history.verdict(candidate.id)
        assert verdict
        found = self._judge().disassemble(
            self._source(candidate.id), costliest_shape(verdict, self.history.bench)
        )
        with Store.open(self._store.folder, write=True) as store:
            store.append(found)

    def _source(self, candidate: str) -> str:
        return self._store.text(self.history.candidates[candidate].source)


@contextmanager
def _study(folder: Path, id: str | None, device: str | None) -> Iterator[_Study]:
    """Open a study. Its judge starts only once something has to be measured."""
    with ExitStack() as stack:
        store = stack.enter_context(Store.open(folder))
        history = excerpt(store, id)
        subject, kind = history.find_timed(id), history.bench.device
        if is_other_kind(device, kind):
            raise UsageError(f"the campaign in {folder} runs on {kind}, not on {device}")
        settings = FitnessSettings(**history.setup.settings.get("fitness", {})).model_copy(
            update={"workers": 1, "max_slowdown": _ANY_SLOWDOWN, "min_own_share": 0}
        )
        samples = library.read_samples(folder)
        judge = cache(lambda: stack.enter_context(Judge(history.problem, settings, device or kind, samples)))
        yield _Study(store, history, subject, judge)


def _without(before: str, after: str, whole: str) -> str:
    source = revert(before, after, whole)
    if fingerprint(source) == fingerprint(whole):
        raise UnusableReply("nothing of it is left in the kernel")
    if static_fault(source):
        raise UnusableReply("the rest is no valid kernel without it")
    return source
