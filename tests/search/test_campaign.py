"""Campaigns with no LLM, through the command line and from Python."""

import asyncio
import os
import pty
import signal
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

from support.command import COMMAND, PRELOADED, evolve, evolve_json
from support.toy import CLOCKED_SEED, SEED

import evolve as package
from evolve.campaign.reporting.winner_file import HEADER

RUN = ("run", "toy", "--device", "cpu")


def test_tune_runs_alone_resumes_and_ends_when_every_setting_is_tried(workspace):
    Path("toy/seed.py").write_text(CLOCKED_SEED)
    first = evolve(*RUN, "--evals", 4).stdout
    assert first.count("GEMINI_API_KEY") == 1
    assert "runs/toy/best.py" in first
    assert "evolve lineage runs/toy" in first
    assert "\x1b" not in first
    before = evolve_json("log", "runs/toy")
    assert len(before) == 4

    assert evolve_json(*RUN, "--evals", 4)["evaluations"] == 4
    ending = evolve_json(*RUN)
    assert ending["stopped"] == "every setting of the knobs has been tried"
    log = evolve_json("log", "runs/toy")
    assert log[:4] == before
    assert len({entry["candidate"] for entry in log}) == len(log) == ending["evaluations"] == 10

    status, chain = evolve_json("status", "runs/toy"), evolve_json("lineage", "runs/toy")
    assert status["best"]["speedup_over_seed"] > 2
    assert (chain[-1]["id"], chain[-1]["time_us"]) == (status["best"]["id"], status["best"]["time_us"])
    assert evolve("show", "runs/toy", chain[0]["id"][:8]).stdout == CLOCKED_SEED
    winner = Path("runs/toy/best.py").read_text().removeprefix(HEADER)
    assert evolve("show", "runs/toy").stdout == evolve_json("show", "runs/toy")["source"] == winner
    assert "REPEATS 4096 → 256" in evolve("lineage", "runs/toy").stdout
    assert status["best"]["id"] in evolve("status", "runs/toy").stdout
    assert sorted(path.name for path in Path("runs/toy").iterdir()) == ["best.py", "campaign.db"]
    assert str(workspace).encode() not in Path("runs/toy/campaign.db").read_bytes()


def test_python_runs_a_campaign_inside_a_running_event_loop(workspace):
    async def notebook_cell():
        return package.run("toy/problem.py", "out", device="cpu", evals=3)

    campaign = asyncio.run(notebook_cell())
    assert campaign.status().evaluations == 3
    assert campaign.show(campaign.lineage()[0].id) == SEED


def test_a_terminal_gets_a_row_for_each_island(workspace):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([*PRELOADED, *RUN, "--evals", "3"], stdout=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # how a pty says that the other end has closed
            while part := os.read(ours, 4096):
                screen += part
    os.close(ours)
    assert process.returncode == 0
    for expected in ("current idea", "memory", "compute", "the seed's speed", "PyTorch's", "$0.00"):
        assert expected in screen.decode()


def test_a_running_campaign_admits_readers_but_no_second_run_and_stops_cleanly_on_a_hangup(workspace):
    endless = ", ".join(map(str, range(500)))
    Path("toy/seed.py").write_text(SEED.replace("# tune: 0, 1", f"# tune: {endless}"))
    heed = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # nohup ignores it
    with subprocess.Popen([*COMMAND, *RUN], stdout=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        try:
            next(line for line in process.stdout if " tune " in line and "alone" not in line)
            assert evolve_json("status", "runs/toy")["evaluations"] >= 2
            assert "another `evolve run`" in evolve(*RUN, status=2).stderr
        finally:
            process.send_signal(signal.SIGHUP)
        assert "Stopped: interrupted." in process.stdout.read()
    assert process.returncode == 0
    assert set(evolve_json("status", "runs/toy")["outcomes"]) <= {"correct", "improved"}
