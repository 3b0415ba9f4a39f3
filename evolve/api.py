"""The Python interface. Each call mirrors a command, and returns what its `--json` prints, as objects.

Calls that only read a campaign must start quickly, so heavier modules are imported where they are used.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evolve import genealogy
from evolve.core.errors import UsageError, read_text
from evolve.core.records import Verdict
from evolve.store import History, Store, excerpt

if TYPE_CHECKING:
    from evolve.campaign import Question, Receipt
    from evolve.genealogy.ideas import IdeaScores

StrPath = str | PathLike[str]


class Campaign:
    """A campaign's folder. Each call reads it again, so this works while the campaign runs."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)

    def __repr__(self) -> str:
        return f"Campaign({str(self.folder)!r})"

    def status(self) -> genealogy.Status:
        """Return the campaign's counts, cost and best kernel."""
        return genealogy.status(self._history())

    def log(
        self,
        *,
        island: str | None = None,
        tag: str | None = None,
        mutator: str | None = None,
        outcome: str | None = None,
    ) -> list[genealogy.LogEntry]:
        """Return every attempt that passes the filters, with its outcome and the reason for it."""
        return genealogy.attempts(self._history(), island=island, tag=tag, mutator=mutator, outcome=outcome)

    def attempt(self, id: str) -> genealogy.Transcript:
        """Return the exact prompt, reply, source and verdict of an attempt, by its id or its candidate's."""
        with Store.open(self.folder) as store:
            history = excerpt(store, id)
            return genealogy.transcript(store, history, history.find_attempt(id))

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield the whole log in order, as plain dicts, with sources, prompts and replies in place."""
        with Store.open(self.folder) as store:
            yield from genealogy.records(store)

    def lineage(self, id: str | None = None) -> list[genealogy.LineageStep]:
        """Return the chain of steps from a seed to a candidate, by default the best."""
        with Store.open(self.folder) as store:
            history = excerpt(store, id)
            return genealogy.lineage(store, history, history.find_candidate(id))

    def diff(self, a: str | None = None, b: str | None = None) -> genealogy.Diff:
        """Return the diff between two candidates.

        With one id it runs from that candidate's parent, and with none from the seed to the best.
        """
        with Store.open(self.folder) as store:
            return genealogy.diff(store, excerpt(store, a, b), a, b)

    def show(self, id: str | None = None) -> str:
        """Return the source of a candidate, by default the best."""
        with Store.open(self.folder) as store:
            return store.text(excerpt(store, id).find_candidate(id).source)

    def ideas(self) -> IdeaScores:
        """Return the trials, wins, gain and cost of each tag, idea and model."""
        from evolve.genealogy.ideas import ideas

        with Store.open(self.folder) as store:
            return ideas(store)

    def ablate(
        self, id: str | None = None, *, device: str | None = None, again: bool = False
    ) -> list[genealogy.StepValue]:
        """Measure how much speed each step contributes to a kernel, by default the best.

        The results are stored, and are measured again only with `again`.
        """
        from evolve.experiments import studies

        id = studies.ablate(self.folder, id, device, again=again)
        with Store.open(self.folder) as store:
            return genealogy.step_values(store, excerpt(store, id), id)

    def explain(
        self, id: str | None = None, *, device: str | None = None, again: bool = False
    ) -> genealogy.Explanation:
        """Compare the seed's measurements with a kernel's. Instructions are counted once, and stored."""
        from evolve.experiments import studies

        id, note = studies.disassemble(self.folder, id, device, again=again)
        with Store.open(self.folder) as store:
            return genealogy.explain(excerpt(store, id), id, note)

    def report(self, out: StrPath | None = None) -> Path:
        """Write the HTML report, and return its path. `out` is a file or a folder, by default this one."""
        from evolve.genealogy.web import write_report

        path = self.folder if out is None else Path(out)
        return write_report(self.folder, path / "report.html" if path.is_dir() else path)

    def export(
        self, out: StrPath, id: str | None = None, *, format: str = "file", upload: str | None = None
    ) -> list[Path]:
        """Write a kernel or the attempts in one of the formats of `evolve export`, and return the files."""
        from evolve.export.formats import export

        return export(self.folder, Path(out), id, format, upload)

    def add(
        self,
        kernel: StrPath | None = None,
        *,
        idea: str | None = None,
        tags: Sequence[str] = (),
        parent: str | None = None,
        island: str | None = None,
        judge: bool = False,
        device: str | None = None,
        input_tokens: int = 0,
        output_tokens: int = 0,
    ) -> Receipt:
        """Add a kernel file or an idea of your own. With both, the idea describes the kernel.

        With `judge`, the receipt has the kernel's verdict.
        """
        from evolve import campaign

        _check_judging(judge, device)
        source = None if kernel is None else read_text(Path(kernel), "kernel file")
        listed, tokens = [tags] if isinstance(tags, str) else tags, (input_tokens, output_tokens)
        receipt = campaign.add(self.folder, source, idea, listed, parent, island, tokens)
        return campaign.judge_now(self.folder, receipt, device) if judge else receipt

    def ask(self, n: int = 4) -> list[Question]:
        """Return up to `n` unanswered prompts."""
        from evolve import campaign

        return campaign.ask(self.folder, n)

    def tell(
        self,
        id: str,
        reply: str,
        *,
        judge: bool = False,
        device: str | None = None,
        input_tokens: int = 0,
        output_tokens: int = 0,
    ) -> Receipt:
        """Answer a prompt. The next `run` judges the kernel that comes of it, or with `judge` this call."""
        from evolve import campaign

        _check_judging(judge, device)
        receipt = campaign.tell(self.folder, id, reply, (input_tokens, output_tokens))
        return campaign.judge_now(self.folder, receipt, device) if judge else receipt

    def skip(self, id: str, reason: str | None = None) -> Receipt:
        """Decline a prompt, so that `ask` gives another."""
        from evolve import campaign

        return campaign.skip(self.folder, id, reason)

    def _history(self) -> History:
        with Store.open(self.folder) as store:
            return History.of(store)


def _check_judging(judge: bool, device: str | None) -> None:
    if device and not judge:
        raise UsageError("a device is for judging the kernel now, so it needs --judge")


def run(
    problem: StrPath,
    out: StrPath | None = None,
    *,
    config: StrPath | Mapping[str, Any] | None = None,
    seed_kernels: Sequence[StrPath] = (),
    device: str | None = None,
    evals: int | None = None,
    minutes: float | None = None,
    usd: float | None = None,
    start_from: StrPath | None = None,
) -> Campaign:
    """Start or resume a campaign, and return when it stops. Progress goes to the logger "evolve".

    `config` is a settings file, or a dict with the same keys. `start_from` is an older campaign, whose
    statistics and elites this one takes over. This also works inside a running event loop.
    """
    from evolve import campaign

    paths = [seed_kernels] if isinstance(seed_kernels, str | PathLike) else seed_kernels
    request = campaign.RunRequest(
        problem=problem if isinstance(problem, str) else Path(problem),
        folder=None if out is None else Path(out),
        settings=config if config is None or isinstance(config, Mapping) else Path(config),
        seed_kernels=[Path(path) for path in paths],
        device=device,
        limits={"evals": evals, "minutes": minutes, "usd": usd},
        start_from=None if start_from is None else Path(start_from),
    )
    return Campaign(campaign.run(request).folder)


def check(
    problem: StrPath,
    candidate: StrPath,
    *,
    device: str | None = None,
    precision: str | None = None,
    timeout: float | None = None,
    compile: bool = False,
    sanitize: bool = False,
) -> Verdict:
    """Judge one candidate file. `compile` also times torch.compile, and `sanitize` runs compute-sanitizer."""
    from evolve import config
    from evolve.fitness.checking import check
    from evolve.problems import library

    path = library.locate(problem if isinstance(problem, str) else Path(problem))
    reference, samples = library.read_problem(path), library.samples_beside(path)
    source = read_text(Path(candidate), "candidate file")
    settings = config.validate({"fitness": {"precision": precision, "timeout": timeout, "workers": 1}}, "")
    return check(
        reference, source, settings.fitness, device, compile=compile, sanitize=sanitize, samples=samples
    )
