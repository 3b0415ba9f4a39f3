import fcntl
import os
from pathlib import Path

import pytest
from simulation import Simulation, World
from support.toy import PROBLEM, SEED


def pytest_collection_modifyitems(items):
    if needing := [item for item in items if item.get_closest_marker("gpu")]:
        import torch

        for item in needing:
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        return (yield)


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
