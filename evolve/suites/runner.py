"""Gives each problem a campaign, or finds its solution, and scores it. It resumes from its files."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evolve import campaign
from evolve.campaign import HOW_TO_ADD_AN_LLM, ProgressCallback, RunRequest, RunSpec
from evolve.core.errors import NoStart, UsageError, read_text
from evolve.core.limits import FILE_BYTES
from evolve.core.records import RULES, Setup, Stage
from evolve.core.source import digest
from evolve.store import History, Store, run_dirs
from evolve.suites import formats, judging
from evolve.suites.scores import Ruling, Score, Scoreboard
from evolve.suites.tasks import Task
from evolve.utils import documents, ownership
from evolve.utils.files import write_whole
from evolve.utils.text import one_line

_MAY_CHANGE = ("too large", "failing")  # with the machine, so such a score is not kept
_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class SuiteOptions:
    folder: Path
    settings: Path | None
    device: str | None
    limits: Mapping[str, float | None]  # of each campaign
    solutions: Path | None
    sample: int


def run(tasks: Sequence[Task], terms: SuiteOptions, watch: ProgressCallback | None = None) -> Scoreboard:
    return _SuiteRunner(terms, watch).run(tasks)


class _SuiteRunner:
    def __init__(self, terms: SuiteOptions, watch: ProgressCallback | None) -> None:
        self._terms = terms
        self._watch = watch
        self._waiting: list[str] = []
        self._sibling = _latest_setup(terms.folder)
        self._given: dict[str, list[Path]] = defaultdict(list)
        for path in sorted(terms.solutions.rglob("*.py")) if terms.solutions else ():
            self._given[path.name].append(path)

    def run(self, tasks: Sequence[Task]) -> Scoreboard:
        self._check(tasks)
        scores = []
        for task in tasks:
            scores.append(score := self._score(task))
            _log.info(f"{task}: {_both(score)}")
        return Scoreboard.of(str(self._terms.folder), scores, self._waiting)

    def _check(self, tasks: Sequence[Task]) -> None:
        terms = self._terms
        if terms.sample < 0:
            raise UsageError(f"--sample takes a number of at least 0, not {terms.sample}")
        for level in {task.level for task in tasks}:
            results = terms.folder / f"level_{level}" / run_dirs.LEVEL_FILE
            if results.is_file() and not formats.are_our_results(read_text(results, "file", FILE_BYTES)):
                raise UsageError(f"{results} holds another program's results; choose another folder with -o")
        if not terms.solutions:
            return
        if any(limit is not None for limit in terms.limits.values()):
            raise UsageError("--solutions runs no campaign, so it takes no --evals, --minutes or --usd")
        if not terms.solutions.is_dir():
            raise UsageError(f"the folder of solutions, {terms.solutions}, does not exist")
        if not any(task.solution_file(terms.sample) in self._given for task in tasks):
            raise UsageError(
                f"{terms.solutions} has no solution such as {tasks[0].solution_file(terms.sample)}"
            )
        for task in tasks:
            if len(found := self._given.get(task.solution_file(terms.sample), [])) > 1:
                raise UsageError(f"both {found[0]} and {found[1]} solve {task}; name the folder of one run")
            own = terms.folder / f"level_{task.level}" / task.solution_file(terms.sample)
            if own.exists() and own.resolve() not in [one.resolve() for one in found]:
                raise UsageError(
                    f"{terms.folder} has the scores of other solutions; choose another folder with -o"
                )

    def _score(self, task: Task) -> Score:
        spec = self._spec(task)
        level, sample = spec.folder.parent, self._terms.sample
        path = spec.folder / f"score_{sample}.json"
        earlier = documents.read(path, Score) if path.is_file() else None
        fitness = spec.config.settings.fitness
        if self._terms.solutions:
            found = self._given.get(task.solution_file(sample))
            source = _text_of(found[0]) if found else Ruling("unsolved", "there is no solution for it")
        elif earlier and earlier.evolve.status == "void" and not Store.exists(spec.folder):
            source = earlier.evolve
        else:
            source = self._evolved(task, spec)
        key = digest(task.source, source, fitness.model_dump(exclude={"shared"}), self._terms.device, RULES)
        if (
            earlier
            and earlier.key == key
            and {earlier.evolve.status, earlier.kernelbench.status}.isdisjoint(_MAY_CHANGE)
        ):
            rulings = earlier.evolve, earlier.kernelbench
        elif isinstance(source, Ruling):
            rulings = source, replace(source, status="unsolved") if source.status == "void" else source
        else:
            rulings = judging.under_both_rules(spec.problem, source, fitness, spec.device)
        documents.write(path, score := Score(task.level, task.id, task.name, sample, *rulings, key))
        every = (documents.read(one, Score) for one in level.glob("*/score_*.json"))
        write_whole(level / run_dirs.LEVEL_FILE, [formats.results(every)])
        return score

    def _spec(self, task: Task) -> RunSpec:
        terms = self._terms
        folder = terms.folder / f"level_{task.level}" / task.name
        problem = folder / "problem.py"
        if not problem.exists():
            write_whole(problem, [task.source])
        elif read_text(problem, "problem file") != task.source:
            raise UsageError(f"{problem} is another version of the problem; choose another folder with -o")
        spec = RunRequest(
            problem, folder, terms.settings, (), terms.device, terms.limits, sibling=self._sibling
        ).resolve()
        campaign.keep_limits(folder, spec.limits)
        return spec

    def _evolved(self, task: Task, spec: RunSpec) -> str | Ruling:
        """Its best kernel, or why there is none."""
        history = History.found_in(spec.folder)
        if not (history and _is_spent(spec, history)):
            try:
                ending = campaign.run(spec, self._watch)
            except NoStart as refusal:
                if refusal.cause == "no seed":
                    raise UsageError(
                        f"KernelBench has no seeds, so it needs an LLM; {HOW_TO_ADD_AN_LLM}"
                    ) from None
                return Ruling(refusal.cause, str(refusal))
            if ending.reason == campaign.INTERRUPTED:
                raise KeyboardInterrupt
            history = ending.history
            self._waiting += [str(spec.folder)] * (ending.wants_replies and not _is_spent(spec, history))
        if not (best := history.best()):
            return Ruling("unsolved", f"no correct kernel in {history.evaluations} evaluations")
        with Store.open(spec.folder) as store:
            source = store.text(best.source)
        exported = formats.solution(task, best.id, source)
        if ownership.is_replaceable(path := spec.folder.parent / task.solution_file(self._terms.sample)):
            write_whole(path, [ownership.sealed(exported, path.suffix)])
        else:
            _log.warning(f"{path} is not as evolve wrote it, so it stays; delete it to get the winner.")
        return source


def _latest_setup(folder: Path) -> Setup | None:
    """Return the setup of the campaign that ran last, whose limits hold for those that have not begun."""
    if not (files := list(folder.glob("level_*/*/campaign.db"))):
        return None
    with Store.open(max(files, key=lambda file: file.stat().st_mtime).parent) as store:
        return store.latest(Setup)


def _is_spent(spec: RunSpec, history: History) -> bool:
    used = history.used()
    return any(used[name] >= limit for name in ("evals", "minutes") if (limit := getattr(spec.limits, name)))


def _text_of(path: Path) -> str | Ruling:
    try:
        return read_text(path, "solution")
    except UsageError as error:
        return Ruling("rejected", str(error), Stage.STATIC)


def _both(score: Score) -> str:
    ours, theirs = _brief(score.evolve), _brief(score.kernelbench)
    return ours if ours == theirs else f"{ours}; by KernelBench's rule, {theirs}"


def _brief(ruling: Ruling) -> str:
    if speedup := ruling.speedup():
        return f"{speedup:.2f}× PyTorch's speed" + (f", but {ruling.reason}" if ruling.reason else "")
    return f"{ruling.status} ({one_line(ruling.reason, 100)})" if ruling.reason else ruling.status
