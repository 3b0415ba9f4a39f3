"""The Python interface. Each call mirrors a command, and returns what its `--json` prints, as objects."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from evolve import campaign, config, genealogy, library
from evolve.errors import read_text
from evolve.fitness import Judge
from evolve.records import Stage, Verdict
from evolve.store import History, Store

StrPath = str | PathLike[str]


class Campaign:
    """A campaign's folder. Each call reads it afresh, so this works beside a running campaign."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)

    def __repr__(self) -> str:
        return f"Campaign({str(self.folder)!r})"

    def status(self) -> genealogy.Status:
        return genealogy.status(self._history())

    def log(self) -> list[genealogy.Entry]:
        """Every attempt, with its outcome and the reason for it."""
        return genealogy.attempts(self._history())

    def lineage(self, id: str | None = None) -> list[genealogy.Step]:
        """The chain from a seed to a candidate; to the best if no id is given."""
        history = self._history()
        return genealogy.lineage(history, history.find_candidate(id))

    def show(self, id: str | None = None) -> str:
        """The source of a candidate; of the best if no id is given."""
        with Store.open(self.folder) as store:
            return store.text(History.of(store).find_candidate(id).source)

    def ideas(self) -> genealogy.Scores:
        """Tags, ideas and models, each with its trials, wins, gain and cost."""
        with Store.open(self.folder) as store:
            return genealogy.ideas(store)

    def add(
        self,
        kernel: StrPath | None = None,
        *,
        idea: str | None = None,
        tags: Sequence[str] = (),
        parent: str | None = None,
        island: str | None = None,
    ) -> campaign.Receipt:
        """Add a kernel file or an idea of your own. With both, the idea describes the kernel."""
        source = None if kernel is None else read_text(Path(kernel), "kernel file")
        return campaign.add(
            self.folder, source, idea, [tags] if isinstance(tags, str) else tags, parent, island
        )

    def ask(self, n: int = 4) -> list[campaign.Question]:
        """Up to `n` unanswered prompts."""
        return campaign.ask(self.folder, n)

    def tell(self, id: str, reply: str) -> campaign.Receipt:
        """Answer a prompt. The next `run` judges the kernel that comes of it."""
        return campaign.tell(self.folder, id, reply)

    def _history(self) -> History:
        with Store.open(self.folder) as store:
            return History.of(store)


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
    paths = [seed_kernels] if isinstance(seed_kernels, str | PathLike) else seed_kernels
    request = campaign.Request(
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
    subject = library.read_problem(library.locate(problem if isinstance(problem, str) else Path(problem)))
    source = read_text(Path(candidate), "candidate file")
    settings = config.validate({"fitness": {"precision": precision, "timeout": timeout, "workers": 1}}, "")
    with Judge(subject, settings.fitness, device) as judge:
        verdict = judge.evaluate(source)
        if sanitize and verdict.ok:
            inspection = judge.sanitize(source)
            if inspection.fault:
                return Verdict(False, Stage.SANITIZER, inspection.fault)
            note = inspection.skipped or "compute-sanitizer finds no fault"
            verdict = replace(verdict, notes=(*verdict.notes, note))
        return replace(verdict, baselines=(judge.time_baseline(),)) if compile and verdict.ok else verdict
