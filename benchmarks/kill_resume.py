"""Kills a campaign with SIGKILL at random moments, resumes it each time, and audits what is stored.

The command line, the OpenAI SDK, the builds and the judge are real. A local server stands in for the model.
"""

import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import yaml

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support.llm_server import KEY, LLMServer
from support.toy import PROBLEM, SEED, current_kernel, edit

from evolve.core.records import Attempt, Evaluation, Plan, Prompt, Reply
from evolve.store import History, Store, conversation

# Notes each verdict as it reaches the loop, before the store has it, so that a loss can show.
WITNESSED = """
from evolve.cli import main
from evolve.fitness.pool.judge_pool import JudgePool
from evolve.core.source import fingerprint

async def evaluate(pool, source, *others, judge=JudgePool.evaluate):
    verdict = await judge(pool, source, *others)
    with open("verdicts", "a") as file:
        print(fingerprint(source), verdict.time_us, file=file)
    return verdict

JudgePool.evaluate = evaluate
main()
"""


def answer(prompt):
    time.sleep(random.uniform(0, 0.8))
    if "JSON list" in prompt:
        return str([{"idea": f"Skip passes, way {random.random()}.", "tags": ["loops"]} for _ in range(3)])
    line = re.search(r"^SHORTCUT = \d+$", current_kernel(prompt), re.MULTILINE)[0]
    return random.choice(["No.", *[edit(line, f"SHORTCUT = {random.randrange(1, 10**6)}")] * 9])


def stored(folder):
    """Read from a copy, so that it is the next run that recovers the database."""
    if not Store.exists(folder / "out"):
        return [], {}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Store.open(shutil.copytree(folder / "out", Path(scratch, "copy"))) as store,
    ):
        history = History.of(store)
        prompts = {attempt: conversation(store, history, attempt).as_text() for attempt in history.prompts}
        return [record for _, record in store.read()], prompts


def survivors(folder, seconds=10):
    """Every process of a run has its folder on its PATH, which workers keep too."""
    deadline = time.monotonic() + seconds
    while True:
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                found += [path.parent.name] * (bytes(folder) in path.read_bytes())
        if not found or time.monotonic() > deadline:
            return found
        time.sleep(0.05)


def start(folder, *flags):
    variables = {
        **os.environ,
        "TEST_KEY": KEY,
        "NO_PROXY": "127.0.0.1",
        "PATH": f"{os.environ['PATH']}:{folder}",
    }
    command = [
        sys.executable,
        "-c",
        WITNESSED,
        "run",
        "toy",
        "-o",
        "out",
        "--device",
        "cpu",
        *map(str, flags),
    ]
    return subprocess.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL)


def prepare(folder, server, seed):
    (folder / "toy").mkdir()
    (folder / "toy/problem.py").write_text(PROBLEM)
    (folder / "toy/seed.py").write_text(seed)
    # With little tuning, most kills fall in a conversation.
    mutators = {name: {} for name in ("ideate", "edit", "repair", "refine", "tune")}
    settings = {"llm": {"main": server.settings("openai")}, "mutators": mutators}
    (folder / "islands.yaml").write_text(yaml.safe_dump(settings))


def audit(folder, server, kills, wait, seed=SEED):
    """`wait` returns at the moment to kill."""
    prepare(folder, server, seed)
    faults, before = Counter(), []
    for number in range(kills + 1):
        server.prompts.clear()
        evaluations = sum(isinstance(record, Evaluation) for record in before)
        with start(folder, "--evals", 10**6 if number < kills else evaluations + 12) as process:
            if number < kills:
                wait()
                process.kill()
        faults["runs that ended otherwise"] += process.returncode != (-9 if number < kills else 0)
        faults["processes left"] += len(survivors(folder))
        after, prompts = stored(folder)
        answered = {record.attempt for record in before if isinstance(record, Reply)}
        may_be_sent = Counter(text for attempt, text in prompts.items() if attempt not in answered)
        faults["stored replies asked for again"] += (Counter(server.prompts) - may_be_sent).total()
        faults["runs that lost stored records"] += after[: len(before)] != before
        before = after
    verdicts = {f"{one.candidate} {one.verdict.time_us}" for one in before if isinstance(one, Evaluation)}
    faults["finished verdicts lost"] = len(set((folder / "verdicts").read_text().splitlines()) - verdicts)
    outcomes = Counter(record.id for record in before if isinstance(record, Attempt))
    plans = [record.id for record in before if isinstance(record, Plan)]
    faults["attempts without exactly one outcome"] = sum(outcomes[plan] != 1 for plan in plans)
    turns = sum(isinstance(record, Prompt) and record.continues is not None for record in before)
    return faults, Counter(type(record).__name__ for record in before) + Counter({"later turns": turns})


if __name__ == "__main__":
    kills, rng = int(sys.argv[1]) if sys.argv[1:] else 50, random.Random(0)
    with tempfile.TemporaryDirectory(prefix="kills") as scratch, LLMServer(answer) as server:
        faults, counts = audit(Path(scratch), server, kills, lambda: time.sleep(rng.uniform(0, 14)))
    print(f"{kills} kills, {counts['Start'] - 1} of them in the search and the rest during start-up")
    print(f"{counts['Plan']} attempts, {counts['Reply']} replies, {counts['Evaluation']} evaluations")
    print(f"{counts['later turns']} of the prompts were later turns of a conversation")
    for fault, count in faults.items():
        print(f"{fault}: {count}")
