import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from simulation import MODEL

from evolve import Campaign, UsageError
from evolve.core.outcomes import Outcome
from evolve.core.records import (
    Attempt,
    Elapsed,
    Evaluation,
    FailureKind,
    Idea,
    Problem,
    Stage,
    Timing,
    Verdict,
)
from evolve.store import Store

pytestmark = pytest.mark.quick

PROBLEM = Problem("name", "source")


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "odd name?#%").mkdir()
    Store.create(path, PROBLEM)
    return path


def records(folder):
    with Store.open(folder) as store:
        return [record for _, record in store.read()]


def test_records_and_texts_come_back_as_they_went_in(folder):
    timing = Timing("shape", 2.0, 1.0, 3.0, 0.5, 20)
    verdict = Verdict(False, Stage.SMOKE, "×", timings=(timing,), failure=FailureKind.WRONG)
    written = [
        Evaluation("id", "bench", verdict),
        Attempt("id", Outcome.IDEAS, ideas=(Idea("text", ("tag",)),)),
    ]
    with Store.open(folder, write=True) as store:
        store.append(*written)
        assert store.text(store.put_text("µ\r\n\0")) == "µ\r\n\0"
    assert records(folder) == [PROBLEM, *written]


def test_a_failed_step_stores_nothing(folder):
    with Store.open(folder, write=True) as store, pytest.raises(KeyError), store.transaction():
        store.append(Elapsed(1))
        raise KeyError
    assert records(folder) == [PROBLEM]


def test_the_file_alone_holds_all_that_a_killed_run_stored(simulation, tmp_path):
    def copy_the_file(model):
        if len(simulation.calls) == 9:
            (tmp_path / "copy").mkdir()
            shutil.copy(simulation.campaign.folder / "campaign.db", tmp_path / "copy")

    simulation.before_call = copy_the_file
    simulation.run({"llm": {"main": {**MODEL, "concurrency": 1}}}, replies=9)
    assert Campaign(tmp_path / "copy").status().replies == 8


def test_damage_anywhere_is_named_or_harmless(simulation):
    simulation.run(evals=10)
    file, rng, messages = simulation.campaign.folder / "campaign.db", random.Random(0), []
    whole = file.read_bytes()
    for at in range(100, len(whole), 1500):
        for damaged in (whole[:at], whole[:at] + rng.randbytes(200) + whole[at + 200 :]):
            file.write_bytes(damaged)
            try:
                simulation.campaign.lineage(), simulation.campaign.status(), simulation.campaign.show()
            except UsageError as error:
                messages.append(str(error))
    assert len(messages) > 20 and all("is damaged" in message for message in messages)


def test_a_column_that_is_no_longer_text_is_named_as_damage(folder):
    with closing(sqlite3.connect(folder / "campaign.db")) as database, database:
        database.execute("UPDATE log SET kind = CAST(x'ff' AS TEXT)")
    with pytest.raises(UsageError, match="is damaged"):
        records(folder)


@pytest.mark.parametrize(
    ("pragma", "message"), [("user_version", "upgrade evolve"), ("application_id", "not a campaign")]
)
def test_a_newer_or_foreign_database_is_refused(folder, pragma, message):
    with closing(sqlite3.connect(folder / "campaign.db")) as database:
        database.execute(f"PRAGMA {pragma} = 99")
    with pytest.raises(UsageError, match=message):
        Store.open(folder)
