"""Machines that differ from a developer's: an older kernel, another vendor's GPUs, missing headers."""

import ast
import re
import sys
import sysconfig
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
import torch
from support.command import python
from support.judging import open_judge, problem
from support.llm_server import LLMServer

from evolve import UsageError
from evolve.fitness.confinement import landlock
from evolve.fitness.devices import require_compiler
from evolve.fitness.doctor import examine
from evolve.fitness.judge import hardware

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(not landlock.version(), reason="needs Landlock")
def test_tritons_cache_works_under_the_first_version_of_landlock(tmp_path):
    script = """
        import sys
        from pathlib import Path
        from triton.runtime.cache import FileCacheManager
        from evolve.fitness import confinement

        confinement.landlock.version = lambda: 1  # a newer kernel then enforces what version 1 does
        readable = confinement.paths.readable()
        confinement.move_into(Path(sys.argv[1]))
        confinement.confine(Path(sys.argv[1]), readable, gpu=False)
        print(Path(FileCacheManager("key").put(b"code", "kernel.cubin")).read_text())
    """
    assert python(script, str(tmp_path)) == "code\n"


def test_a_rocm_build_gets_one_message_from_doctor_and_from_the_judge(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(UsageError, match="ROCm") as caught:
        hardware.choose("cuda")
    assert examine()["problems"]["GPUs"] == str(caught.value)
    assert hardware.choose("cpu").type == "cpu"


def test_missing_python_headers_get_one_message_from_doctor_and_from_a_run(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(UsageError, match=r"no Python\.h") as caught:
        require_compiler("triton", "cuda")
    assert examine()["problems"]["Triton"] == str(caught.value)


def test_a_problem_that_downloads_is_told_that_workers_may_not():
    with LLMServer(None) as server:
        port = server.server_port
        top = f"""
            import socket
            try:
                socket.create_connection(("127.0.0.1", {port})).close()
            except PermissionError as error:
                raise OSError("Check the cache's permissions") from error
        """
        with pytest.raises(UsageError, match=r"line \d+ of the problem .* downloads something"):
            open_judge(problem("return x + 1", "torch.randn(8)", top=top), "cpu")


def test_every_package_that_the_source_imports_is_declared():
    def canonical(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (names for extra, names in project["optional-dependencies"].items() if extra != "dev")
    declared = {canonical(name) for names in (project["dependencies"], *extras) for name in names}
    imported = set()
    for path in (ROOT / "evolve").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    providers = metadata.packages_distributions()
    outside = (imported - sys.stdlib_module_names - {"evolve"}) & providers.keys()
    assert "pydantic_core" in outside
    assert [name for name in outside if not declared & set(map(canonical, providers[name]))] == []
