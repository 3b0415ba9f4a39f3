import fcntl
import json
import os
import sqlite3
from contextlib import suppress

import pytest
import torch
from simulation import MODEL, Simulation, World
from support import preloading
from support.toy import PROBLEM, SEED

from evolve import campaign
from evolve.campaign.setup.launch import run_campaign
from evolve.export import call_patterns, exported_kernel
from evolve.fitness import client
from evolve.problems.loading import LoadedProblem
from evolve.store import Store

_LOCK = os.open(__file__, os.O_RDONLY)


def pytest_configure():
    torch.set_num_threads(1)  # see preloading.ONE_THREAD


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item, nextitem):
    """A row of `alone` tests keeps the lock, or each would wait for a whole test of the other worker."""
    if not torch.cuda.is_available():  # they are all skipped
        return (yield)
    alone, next_alone = (one and one.get_closest_marker("alone") for one in (item, nextitem))
    fcntl.flock(_LOCK, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
    try:
        return (yield)
    finally:
        if not (alone and next_alone):
            fcntl.flock(_LOCK, fcntl.LOCK_UN)


@pytest.fixture(autouse=True, scope="session")
def no_real_services(tmp_path_factory):
    """A developer's keys must never reach a real API from a test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("GEMINI_", "GOOGLE_", "OPENAI_", "ANTHROPIC_")):
                patch.delenv(name)
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def fork_servers(no_real_services):
    with preloading.fork_servers() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(client, "_Processes", preloading.Processes)
        yield name


@pytest.fixture(autouse=True, scope="module")
def preloaded_judges(fork_servers, request):
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("cold"):
            patch.setenv(preloading.VARIABLE, fork_servers)
            for name, value in preloading.ONE_THREAD.items():
                patch.setenv(name, value)
        yield


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """No test cuts the power, and a simulated campaign would spend a quarter of its time on syncing."""

    def connect(store, *arguments, connect=Store.__init__):
        connect(store, *arguments)
        with suppress(sqlite3.DatabaseError):  # some are damaged on purpose
            store._db.execute("PRAGMA synchronous = OFF")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Store, "__init__", connect)
        yield


@pytest.fixture
def surveyed_here(tmp_path, monkeypatch):
    """An export reads its problem in this process, which has PyTorch loaded."""

    def survey(history):
        meta = torch.device("meta")
        (folder := tmp_path / "survey").mkdir(exist_ok=True)
        return call_patterns.survey(
            LoadedProblem(history.problem.source, folder, meta, kind=history.bench.device)
        )

    monkeypatch.setattr(exported_kernel, "_survey", survey)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """An empty working folder, but for toy/problem.py and toy/seed.py."""
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/problem.py").write_text(PROBLEM)
    (tmp_path / "toy/seed.py").write_text(SEED)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def simulation(tmp_path, monkeypatch):
    """The real loop and store, with a simulated model, judge and clock."""
    monkeypatch.chdir(tmp_path)
    return Simulation(tmp_path, World())


@pytest.fixture
def simulated_runs(simulation, monkeypatch):
    """Commands that run many campaigns get the simulation too. Returns the folder's name for each run."""
    names = []

    def run(spec, watch):
        names.append(spec.folder.name)
        return simulation.play(run_campaign(spec, simulation.stop, simulation.open, watch))

    monkeypatch.setattr(campaign, "run", run)
    (simulation.folder / "islands.yaml").write_text(json.dumps({"llm": {"main": MODEL}}))
    return names
