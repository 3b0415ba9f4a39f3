import shutil
import sqlite3
from contextlib import closing

import pytest

from evolve import UsageError
from evolve.outcomes import Outcome
from evolve.records import Attempt, Elapsed, Evaluation, Idea, Problem, Stage, Timing, Verdict
from evolve.store import Store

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
    written = [
        Evaluation("id", "bench", Verdict(False, Stage.SMOKE, "×", timings=(timing,))),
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


def test_a_copy_taken_during_a_run_is_whole_and_the_log_is_folded_in_on_exit(folder, tmp_path):
    with Store.open(folder, write=True) as store:
        store.share()
        store.append(Elapsed(1))
        assert records(shutil.copytree(folder, tmp_path / "copy")) == records(folder) == [PROBLEM, Elapsed(1)]
    assert [path.name for path in folder.iterdir()] == ["campaign.db"]


@pytest.mark.parametrize(
    ("pragma", "message"), [("user_version", "upgrade evolve"), ("application_id", "not a campaign")]
)
def test_a_newer_or_foreign_database_is_refused(folder, pragma, message):
    with closing(sqlite3.connect(folder / "campaign.db")) as database:
        database.execute(f"PRAGMA {pragma} = 99")
    with pytest.raises(UsageError, match=message):
        Store.open(folder)
