"""Runs a campaign for each problem, or finds its given solution, and scores it. A rerun resumes."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evolve import campaign
from evolve.campaign import HOW_TO_ADD_AN_LLM, ProgressCallback, RunRequest, RunSpec
from evolve.core.errors import ProblemUnusable, UsageError, read_text
from evolve.core.limits import FILE_BYTES
from evolve.core.records import RULES, Setup, Stage
from evolve.core.source import digest
from evolve.store import History, Store, run_dirs
from evolve.suites import formats, judging
from evolve.suites.scores import RuleResult, Score, Scoreboard
from evolve.suites.tasks import Task
from evolve.utils import documents, ownership
from evolve.utils.files import write_atomically
from evolve.utils.plurals import counted
from evolve.utils.text import one_line

_TRANSIENT_STATUSES = ("too large", "failing")  # these depend on the machine, so they are scored again
_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class SuiteOptions:
    """The options of `evolve kernelbench`."""

    folder: Path
    settings: Path | None
    device: str | None
    limits: Mapping[str, float | None]  # of each campaign
    solutions: Path | None
    sample: int

    def level_folder(self, level: int) -> Path:
        """Return the folder of one level's campaigns, solutions and results."""
        return self.folder / f"level_{level}"


def run(
    tasks: Sequence[Task], options: SuiteOptions, on_progress: ProgressCallback | None = None
) -> Scoreboard:
    """Solve and score each task, and return the scores with their totals."""
    return _SuiteRunner(options, on_progress).run(tasks)


class _SuiteRunner:
    """Solves and scores tasks one after another, and writes each score as soon as it has it."""

    def __init__(self, options: SuiteOptions, on_progress: ProgressCallback | None) -> None:
        self._options = options
        self._on_progress = on_progress
        self._waiting: list[str] = []
        self._sibling = _latest_setup(options.folder)
        self._solution_paths: dict[str, list[Path]] = defaultdict(list)
        for path in sorted(options.solutions.rglob("*.py")) if options.solutions else ():
            self._solution_paths[path.name].append(path)

    def run(self, tasks: Sequence[Task]) -> Scoreboard:
        """Check the options, score each task, and return the scoreboard."""
        self._check_options(tasks)
        scores = []
        for task in tasks:
            scores.append(score := self._score(task))
            _log.info(f"{task}: {_describe_score(score)}")
        return Scoreboard.of(str(self._options.folder), scores, self._waiting)

    def _check_options(self, tasks: Sequence[Task]) -> None:
        options = self._options
        if options.sample < 0:
            raise UsageError(f"--sample takes a number of at least 0, not {options.sample}")
        for level in {task.level for task in tasks}:
            results = options.level_folder(level) / run_dirs.LEVEL_FILE
            if results.is_file() and not formats.are_our_results(read_text(results, "file", FILE_BYTES)):
                raise UsageError(f"{results} holds another program's results; choose another folder with -o")
        if not options.solutions:
            return
        if any(limit is not None for limit in options.limits.values()):
            raise UsageError("--solutions runs no campaign, so it takes no --evals, --minutes or --usd")
        if not options.solutions.is_dir():
            raise UsageError(f"the folder of solutions, {options.solutions}, does not exist")
        if not any(task.solution_file(options.sample) in self._solution_paths for task in tasks):
            raise UsageError(
                f"{options.solutions} has no solution such as {tasks[0].solution_file(options.sample)}"
            )
        for task in tasks:
            if len(paths := self._solution_paths.get(task.solution_file(options.sample), [])) > 1:
                raise UsageError(f"both {paths[0]} and {paths[1]} solve {task}; name the folder of one run")
            own = options.level_folder(task.level) / task.solution_file(options.sample)
            if own.exists() and own.resolve() not in [path.resolve() for path in paths]:
                raise UsageError(
                    f"{options.folder} has the scores of other solutions; choose another folder with -o"
                )

    def _score(self, task: Task) -> Score:
        """Return a task's score, which is reused if nothing that it depends on has changed."""
        spec = self._spec(task)
        level, sample = spec.folder.parent, self._options.sample
        path = spec.folder / f"score_{sample}.json"
        earlier = documents.read(path, Score) if path.is_file() else None
        fitness = spec.config.settings.fitness
        if self._options.solutions:
            paths = self._solution_paths.get(task.solution_file(sample))
            source = (
                _read_solution(paths[0]) if paths else RuleResult("unsolved", "there is no solution for it")
            )
        elif earlier and earlier.evolve.status == "void" and not Store.exists(spec.folder):
            source = earlier.evolve
        else:
            source = self._evolve(task, spec)
        key = digest(task.source, source, fitness.model_dump(exclude={"shared"}), self._options.device, RULES)
        if (
            earlier
            and earlier.key == key
            and {earlier.evolve.status, earlier.kernelbench.status}.isdisjoint(_TRANSIENT_STATUSES)
        ):
            results = earlier.evolve, earlier.kernelbench
        elif isinstance(source, RuleResult):
            results = source, replace(source, status="unsolved") if source.status == "void" else source
        else:
            results = judging.under_both_rules(spec.problem, source, fitness, spec.device)
        documents.write(path, score := Score(task.level, task.id, task.name, sample, *results, key))
        level_scores = (documents.read(file, Score) for file in level.glob("*/score_*.json"))
        write_atomically(level / run_dirs.LEVEL_FILE, [formats.results(level_scores)])
        return score

    def _spec(self, task: Task) -> RunSpec:
        """Write a task's problem file, and return the specification of its campaign."""
        options = self._options
        folder = options.level_folder(task.level) / task.name
        problem = folder / "problem.py"
        if not problem.exists():
            write_atomically(problem, [task.source])
        elif read_text(problem, "problem file") != task.source:
            raise UsageError(f"{problem} is another version of the problem; choose another folder with -o")
        spec = RunRequest(
            problem, folder, options.settings, (), options.device, options.limits, sibling=self._sibling
        ).resolve()
        campaign.keep_limits(folder, spec.limits)
        return spec

    def _evolve(self, task: Task, spec: RunSpec) -> str | RuleResult:
        """Run a task's campaign. Return its best kernel's source, or a result that says why it has none."""
        history = History.found_in(spec.folder)
        if not (history and _is_budget_spent(spec, history)):
            try:
                outcome = campaign.run(spec, self._on_progress)
            except ProblemUnusable as error:
                if error.cause == "no seed":
                    raise UsageError(
                        f"KernelBench has no seeds, so it needs an LLM; {HOW_TO_ADD_AN_LLM}"
                    ) from None
                return RuleResult(error.cause, str(error))
            if outcome.reason == campaign.INTERRUPTED:
                raise KeyboardInterrupt
            history = outcome.history
            if outcome.wants_replies and not _is_budget_spent(spec, history):
                self._waiting.append(str(spec.folder))
        if not (best := history.best()):
            evaluations = counted(history.evaluations, "evaluation")
            return RuleResult("unsolved", f"no correct kernel in {evaluations}")
        with Store.open(spec.folder) as store:
            source = store.text(best.source)
        exported = formats.solution(task, best.id, source)
        if ownership.is_replaceable(path := spec.folder.parent / task.solution_file(self._options.sample)):
            write_atomically(path, [ownership.sealed(exported, path.suffix)])
        else:
            _log.warning(f"{path} is not as evolve wrote it, so it stays; delete it to get the winner.")
        return source


def _latest_setup(folder: Path) -> Setup | None:
    """Return the setup of the campaign that ran last, whose limits hold for those that have not begun."""
    if not (files := list(folder.glob("level_*/*/campaign.db"))):
        return None
    with Store.open(max(files, key=lambda file: file.stat().st_mtime).parent) as store:
        return store.latest(Setup)


def _is_budget_spent(spec: RunSpec, history: History) -> bool:
    used = history.used()
    return any(used[name] >= limit for name in ("evals", "minutes") if (limit := getattr(spec.limits, name)))


def _read_solution(path: Path) -> str | RuleResult:
    try:
        return read_text(path, "solution")
    except UsageError as error:
        return RuleResult("rejected", str(error), Stage.STATIC)


def _describe_score(score: Score) -> str:
    ours, theirs = _describe_result(score.evolve), _describe_result(score.kernelbench)
    return ours if ours == theirs else f"{ours}; by KernelBench's rule, {theirs}"


def _describe_result(result: RuleResult) -> str:
    if speedup := result.speedup():
        return f"{speedup:.2f}× PyTorch's speed" + (f", but {result.reason}" if result.reason else "")
    return f"{result.status} ({one_line(result.reason, 100)})" if result.reason else result.status
