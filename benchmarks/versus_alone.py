"""A model through evolve's default search, against the same model working alone, on the same GPU.

Each side writes four kernels a round for each problem in new_problems/. Run `start` on the GPU. For each
round, run `ask` and answer what it lists until it lists nothing, have the lone model do its round, and run
`judge` on the GPU. `compare` then times the two winners interleaved. Only those three need the GPU.

The search's model gets one prompt, and whatever `evolve tell` answers. The lone model gets the folder
`alone`, with the same description of the problem, its notes and earlier kernels, and what `evolve check` said
of them. It may compile as often as it likes, with `build` or with nvcc.
"""

import io
import json
import re
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import typer

import evolve
from evolve.cli import output
from evolve.config import FitnessSettings
from evolve.experiments.preview import preview
from evolve.fitness import Incumbent, Judge, SeedBaseline, drafts
from evolve.store import History, Store, conversation

PROBLEMS = sorted(Path(__file__).with_name("new_problems").glob("*.py"))
KERNELS_PER_ROUND = 4
# The search's settings are the defaults. All campaigns share one GPU, so each has few workers.
FITNESS = {"workers": 3, "timeout": 10}
SETTINGS = {"llm": {"agent": {"provider": "external", "model": "claude"}}, "fitness": FITNESS}
ALONE = """
# Your task

You have three rounds to write the fastest kernel that you can, and four kernels in each. Only the fastest
correct one counts. Name them round1_a.py to round1_d.py, and so on. After each round, each gets a .txt file
with its verdict and its time. Keep what you want to remember in notes.md.
"""

app = typer.Typer(help=__doc__, add_completion=False)


def places(folder):
    return [folder / problem.stem for problem in PROBLEMS]


def history_of(place):
    return History.found_in(place / "campaign")


def open_judge(place):
    return Judge(history_of(place).problem, FitnessSettings(**FITNESS), "cuda")


def run_campaign(place):
    problem = next(path for path in PROBLEMS if path.stem == place.name)
    status = evolve.run(problem, place / "campaign", config=SETTINGS, device="cuda", evals=10_000).status()
    print(f"{place.name}, search: {status.evaluations} evaluations, {status.best and status.best.time_us} µs")


def describe_to_lone_model(place):
    """Write the problem and the rules as the search's prompts give them, but for the tuner."""
    prompt = preview(place / "campaign", "translate")
    task = prompt.text[: prompt.stable].replace(", taking one step in an evolutionary search", ", looking")
    task = re.sub(r"- Write each constant that is worth searching.*\n", "", task)
    (place / "alone").mkdir()
    (place / "alone/task.md").write_text(task + ALONE)


def lone_best(place):
    verdicts = {path.stem: json.loads(path.read_text()) for path in place.glob("round*.json")}
    times = {name: verdict["time_us"] for name, verdict in verdicts.items() if verdict["confirmed"]}
    name = min(times, key=times.get, default=None)
    return name and Incumbent((place / f"alone/{name}.py").read_text(), times[name])


def check_lone_kernels(place):
    waiting = [
        path for path in sorted(place.glob("alone/round*.py")) if not path.with_suffix(".txt").exists()
    ]
    best = lone_best(place)  # only a kernel that may beat it gets the slow confirmation, as in the search
    with open_judge(place) as judge, ThreadPoolExecutor(judge.workers) as threads:
        evaluate = partial(judge.evaluate, incumbent=best)
        for path, verdict in zip(waiting, threads.map(evaluate, map(Path.read_text, waiting)), strict=True):
            with redirect_stdout(io.StringIO()) as text:
                output.verdict(verdict)
            path.with_suffix(".txt").write_text(text.getvalue())
            (place / f"{path.stem}.json").write_text(json.dumps(asdict(verdict)))
            print(f"{place.name}, {path.stem}: {text.getvalue().splitlines()[0][:150]}")


def paired_gain(place):
    """Return the lone winner's time over that of the search's. Each is the candidate in turn.

    A side with no correct kernel is left with PyTorch.
    """
    history, lone = history_of(place), lone_best(place)
    pytorch = history.problem.source + "\nModelNew = Model\n"
    ours = evolve.Campaign(place / "campaign").show() if history.best() else pytorch
    theirs = lone.source if lone else pytorch
    with open_judge(place) as judge:
        first, second = (
            judge.evaluate(a, seed=SeedBaseline(b, ())) for a, b in ((ours, theirs), (theirs, ours))
        )
    gain = geometric_mean([first.gains[0].ratio, 1 / second.gains[0].ratio])
    print(f"{place.name}: {first.time_us:.1f} µs through evolve, {second.time_us:.1f} µs alone; {gain:.3f}")
    return gain


def characters_of_search(place):
    """Return the length of all that the model read, with each turn's whole conversation, and wrote."""
    with Store.open(place / "campaign") as store:
        history = History.of(store)
        read = sum(len(conversation(store, history, attempt).as_text()) for attempt in history.replies)
        return read, sum(len(store.text(reply.text)) for reply in history.replies.values())


def characters_of_lone_model(place):
    """Return the same for the lone model. In each round it reads its task, and all that came before."""

    def length(pattern):
        return sum(len(path.read_text()) for path in place.glob(f"alone/{pattern}"))

    kernels_and_verdicts = 2 * length("round1*") + length("round2*")
    read = 3 * length("task.md") + 2 * length("notes.md") + kernels_and_verdicts
    return read, length("round*.py") + length("notes.md")


def side_by_side(*jobs):
    with ProcessPoolExecutor(len(jobs)) as pool:
        return [future.result() for future in [pool.submit(*job) for job in jobs]]


@app.command()
def start(folder: Path):
    """Begin the campaigns, which time PyTorch."""
    side_by_side(*((run_campaign, place) for place in places(folder)))


@app.command()
def ask(folder: Path, round: int):
    """Write the prompts that this round still needs. It waits for ideas, which change the next ones."""
    for place in places(folder):
        if not (place / "alone").exists():
            describe_to_lone_model(place)
        campaign, questions = evolve.Campaign(place / "campaign"), []
        made = sum(bool(entry.candidate and entry.model) for entry in campaign.log())
        while made + len(questions) < round * KERNELS_PER_ROUND:
            questions = campaign.ask(len(questions) + 1)
            if any(question.mutator == "ideate" for question in questions):
                break
        for question in questions:
            (path := place / "prompts" / f"{question.id}.md").parent.mkdir(exist_ok=True)
            path.write_text(question.prompt)
            print(place.name, question.id, question.mutator)


@app.command()
def build(kernel: Path):
    """Compile one of the lone model's kernels, as `evolve tell` does for the search."""
    history = history_of(next(parent for parent in kernel.resolve().parents if parent.name == "alone").parent)
    report = drafts.build(kernel.read_text(), history.problem, history.bench)
    print(
        report.error or "\n".join(["It builds.", *report.findings])
        if report
        else "This machine cannot build it."
    )


@app.command()
def judge(folder: Path):
    """Judge both sides' new kernels."""
    side_by_side(*((job, place) for place in places(folder) for job in (run_campaign, check_lone_kernels)))


@app.command()
def compare(folder: Path):
    """Time the two winners of each problem interleaved."""
    gains = side_by_side(*((paired_gain, place) for place in places(folder)))
    print(f"geometric mean {geometric_mean(gains):.3f} on {history_of(places(folder)[0]).bench.hardware}")


@app.command()
def tokens(folder: Path):
    """Estimate each side's tokens as a third of its characters. Thinking and other tools are left out."""
    for place in places(folder):
        for side, count in (("through evolve", characters_of_search), ("alone", characters_of_lone_model)):
            read, written = count(place)
            print(f"{place.name}, {side}: {read // 3:,} tokens read, {written // 3:,} written")


if __name__ == "__main__":
    app()
