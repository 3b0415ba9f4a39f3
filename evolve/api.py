"""The Python interface. Each call mirrors a command, and returns what its `--json` prints, as objects.

What only reads a campaign must start at once, so the rest is imported by the calls that need it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evolve import genealogy
from evolve.core.errors import read_text
from evolve.core.records import Verdict
from evolve.store import History, Store, excerpt

if TYPE_CHECKING:
    from evolve.campaign import Question, Receipt
    from evolve.genealogy.ideas import IdeaScores

StrPath = str | PathLike[str]


class Campaign:
    """A campaign's folder. Each call reads it afresh, so this works beside a running campaign."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)

    def __repr__(self) -> str:
        return f"Campaign({str(self.folder)!r})"

    def status(self) -> genealogy.Status:
        return genealogy.status(self._history())

    def log(
        self,
        *,
        island: str | None = None,
        tag: str | None = None,
        mutator: str | None = None,
        outcome: str | None = None,
    ) -> list[genealogy.Entry]:
        """Every attempt that passes the filters, with its outcome and the reason for it."""
        return genealogy.attempts(self._history(), island=island, tag=tag, mutator=mutator, outcome=outcome)

    def attempt(self, id: str) -> genealogy.Transcript:
        """The exact prompt, reply, source and verdict of an attempt, by its id or its candidate's."""
        with Store.open(self.folder) as store:
            history = excerpt(store, id)
            return genealogy.transcript(store, history, history.find_attempt(id))

    def records(self) -> Iterator[dict[str, Any]]:
        """The whole log in order, as plain dicts, with sources, prompts and replies in place."""
        with Store.open(self.folder) as store:
            yield from genealogy.records(store)

    def lineage(self, id: str | None = None) -> list[genealogy.LineageStep]:
        """The chain from a seed to a candidate; to the best if no id is given."""
        with Store.open(self.folder) as store:
            history = excerpt(store, id)
            return genealogy.lineage(store, history, history.find_candidate(id))

    def diff(self, a: str | None = None, b: str | None = None) -> genealogy.Diff:
        """Between two candidates, from one's parent to it, or from the seed to the best."""
        with Store.open(self.folder) as store:
            return genealogy.diff(store, excerpt(store, a, b), a, b)

    def show(self, id: str | None = None) -> str:
        """The source of a candidate; of the best if no id is given."""
        with Store.open(self.folder) as store:
            return store.text(excerpt(store, id).find_candidate(id).source)

    def ideas(self) -> IdeaScores:
        """Tags, ideas and models, each with its trials, wins, gain and cost."""
        from evolve.genealogy.ideas import ideas

        with Store.open(self.folder) as store:
            return ideas(store)

    def ablate(
        self, id: str | None = None, *, device: str | None = None, again: bool = False
    ) -> list[genealogy.StepValue]:
        """What each step is worth in a kernel. Results are stored, and measured anew only with `again`."""
        from evolve.experiments import studies

        id = studies.ablate(self.folder, id, device, again=again)
        with Store.open(self.folder) as store:
            return genealogy.worths(store, excerpt(store, id), id)

    def explain(
        self, id: str | None = None, *, device: str | None = None, again: bool = False
    ) -> genealogy.Explanation:
        """The seed and a kernel on measured facts. Their instructions are counted once, and stored."""
        from evolve.experiments import studies

        id, note = studies.disassemble(self.folder, id, device, again=again)
        with Store.open(self.folder) as store:
            return genealogy.explain(excerpt(store, id), id, note)

    def report(self, out: StrPath | None = None) -> Path:
        """Write the HTML report, as a file or into a folder; by default into the campaign's."""
        from evolve.genealogy.web import write_report

        path = self.folder if out is None else Path(out)
        return write_report(self.folder, path / "report.html" if path.is_dir() else path)

    def export(
        self, out: StrPath, id: str | None = None, *, format: str = "file", upload: str | None = None
    ) -> list[Path]:
        """Write a kernel as `file` or `hf`, or the attempts as `tsv` or `jsonl`. Returns the files."""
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
    ) -> Receipt:
        """Add a kernel file or an idea of your own. With both, the idea describes the kernel."""
        from evolve import campaign

        source = None if kernel is None else read_text(Path(kernel), "kernel file")
        return campaign.add(
            self.folder, source, idea, [tags] if isinstance(tags, str) else tags, parent, island
        )

    def ask(self, n: int = 4) -> list[Question]:
        """Up to `n` unanswered prompts."""
        from evolve import campaign

        return campaign.ask(self.folder, n)

    def tell(self, id: str, reply: str) -> Receipt:
        """Answer a prompt. The next `run` judges the kernel that comes of it."""
        from evolve import campaign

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
    subject, samples = library.read_problem(path), library.samples_beside(path)
    source = read_text(Path(candidate), "candidate file")
    settings = config.validate({"fitness": {"precision": precision, "timeout": timeout, "workers": 1}}, "")
    return check(
        subject, source, settings.fitness, device, compile=compile, sanitize=sanitize, samples=samples
    )
