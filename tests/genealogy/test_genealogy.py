"""lineage, diff, log and the records, on exact histories and on a simulated search."""

import json
import os
import pty
import subprocess
from contextlib import suppress
from dataclasses import replace

import pytest
from support.command import COMMAND, evolve, evolve_json
from support.stored import HOSTILE, Stored

from evolve import UsageError, genealogy
from evolve.cli import summary
from evolve.core.records import Inspection, Migration
from evolve.store import History, Store, database, excerpt

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def campaign(tmp_path_factory):
    made = Stored(tmp_path_factory.mktemp("genealogy") / "run")
    knobs = "A = {}  # tune: 0, 1, 2\nB = {}  # tune: (1, 2), (3, 4)\n".format
    made.seed = made.grow(knobs(0, (1, 2)), 100, idea="The seed.")
    tuned = made.grow(knobs(1, (3, 4)), 90, made.seed, mutator="tune", idea="A 0 → 1, B (1, 2) → (3, 4)")
    made.tuned = made.grow(knobs(2, (3, 4)), 80, tuned, mutator="tune", idea="A 1 → 2")
    made.append(Migration(made.tuned, "a", "b"))
    made.broken = made.grow(
        "A = 3\n", None, made.tuned, island="b", idea=HOSTILE, tags=["loops"], reason=HOSTILE
    )
    mended = made.grow(
        "A = 4\n", 79.5, made.broken, island="b", mutator="repair", tags=["loops"], reply=HOSTILE
    )
    made.other_parent = made.grow("A = 5\n", 95, made.seed, idea="The other idea.")
    made.winner = made.grow(
        "A = 6  # \x1b[2J\n", 40, mended, made.other_parent, island="b", mutator="crossover"
    )
    return made


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    subprocess.run([*COMMAND, *map(str, arguments)], stdout=theirs, check=True)
    os.close(theirs)
    shown = b""
    with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        while part := terminal.read(4096):
            shown += part
    return shown.decode()


def test_lineage_draws_tuning_migration_noise_repair_and_crossover(campaign):
    drawn = evolve("lineage", campaign.folder).stdout
    expected = [
        f"● {campaign.tuned}    80.0 µs  1.25× (1.20 to 1.30)  2 steps of tune on a",
        ": A 0 → 2, B (1, 2) → (3, 4)",
        "┊ moves from a to b",
        f"✗ {campaign.broken}          -  edit on b by scripted  [loops]",
        "79.5 µs  1.01× (0.97 to 1.05), within noise  repair on b",
        f"│ ○ {campaign.other_parent} of a, 95.0 µs: The other idea.\n├─╯\n● {campaign.winner}",
    ]
    places = [drawn.index(text) for text in expected]
    assert places == sorted(places)
    assert [step.gain and round(step.gain, 2) for step in campaign.lineage()] == [
        None,
        1.11,
        1.12,
        None,
        1.01,
        1.99,
    ]


def test_diff_takes_two_one_or_no_ids(campaign):
    added = "+A = 2  # tune: 0, 1, 2\n+B = (3, 4)  # tune: (1, 2), (3, 4)\n"
    assert campaign.diff(campaign.other_parent[:5], campaign.tuned).diff.endswith("@@\n-A = 5\n" + added)
    assert campaign.diff(campaign.broken).a == campaign.tuned
    assert (campaign.diff().a, campaign.diff().b_us) == (campaign.seed, 40)
    assert evolve("diff", campaign.folder).stdout == campaign.diff().diff
    assert campaign.diff("seed", campaign.attempt("best").id[:6]) == campaign.diff()
    with pytest.raises(UsageError, match="no candidate 'zz'"):
        campaign.diff(campaign.seed, "zz")


def test_log_filters_and_shows_one_attempt_exactly(campaign):
    assert [
        len(campaign.log(**filters))
        for filters in ({"island": "b"}, {"tag": "loops"}, {"outcome": "unusable"})
    ] == [3, 2, 0]
    [entry] = evolve_json(
        "log", campaign.folder, "--tag", "loops", "--mutator", "edit", "--outcome", "rejected"
    )
    assert entry["candidate"] == campaign.broken
    found = evolve_json("log", campaign.folder, entry["id"][:7])
    assert (found["prompt"], found["reply"], found["verdict"]["reason"]) == (
        f"Please: {HOSTILE}",
        "A reply.",
        HOSTILE,
    )
    assert campaign.attempt(campaign.broken).id == entry["id"]
    with pytest.raises(UsageError, match="did you mean 'loops'"):
        campaign.log(tag="loop")


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        (1, ["1 more request,", "(1 token,", "1 restart\n", "1 reply,"]),
        (2000, ["2,000 more requests,", "(2,000 tokens,", "2,000 restarts\n", "2,000 replies,"]),
    ],
)
def test_counts_agree_with_their_nouns(campaign, capsys, count, expected):
    counts = dict.fromkeys(["lost_requests", "tokens", "restarts"], count)
    summary.status(replace(campaign.status(), **counts, limits={"replies": count}))
    printed = capsys.readouterr().out
    assert [text for text in expected if text not in printed] == []


def test_hostile_text_cannot_drive_a_terminal(campaign):
    for command in (["lineage"], ["log"], ["log", campaign.broken], ["show"], ["diff"], ["ideas"]):
        shown = on_a_terminal(command[0], campaign.folder, *command[1:])
        assert not any(code in shown for code in ("\x1b]", "\x1b[2J", "\x1b[31m[bold]", "\x07", "\u202e"))
        assert "[31m[bold]" in shown or "[2J" in shown
    assert evolve("show", campaign.folder).stdout == "A = 6  # \x1b[2J\n"


def test_the_records_are_plain_and_hold_their_texts(campaign):
    records = list(campaign.records())
    assert json.loads(json.dumps(records)) == records
    assert [record["seq"] for record in records] == list(range(1, len(records) + 1))
    assert HOSTILE in [record["text"] for record in records if record["kind"] == "Reply"]
    assert (
        next(record for record in records if record["kind"] == "Candidate")["source"]
        == campaign.show("seed")
        != ""
    )


@pytest.mark.parametrize("batch", [37, 10**6])
def test_an_excerpt_agrees_with_the_whole_history_with_and_without_an_index(simulation, monkeypatch, batch):
    monkeypatch.setattr(database, "_INDEX_EVERY", batch)
    best = simulation.run(evals=120).history.best()
    with Store.open(simulation.campaign.folder, write=True) as store:
        store.append(Inspection(best.id, simulation.bench.key, "a stray write"))
        whole = History.of(store)
        assert bool(store.indexed_to()) == (batch == 37)
        assert excerpt(store).best() == whole.best() != best
        assert len(excerpt(store).candidates) < len(whole.candidates)
        for id, candidate in list(whole.candidates.items())[::7]:
            assert genealogy.lineage(store, excerpt(store, id[:6]), candidate) == genealogy.lineage(
                store, whole, candidate
            )
        for id, plan in list(whole.plans.items())[::7]:
            assert genealogy.transcript(store, excerpt(store, id), plan) == genealogy.transcript(
                store, whole, plan
            )
