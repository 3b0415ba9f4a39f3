"""The product as it is installed, away from its checkout."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.command import evolve, python

pytestmark = pytest.mark.cold
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment with evolve's wheel, which borrows only the dependencies from this one."""
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/*/site-packages")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True
    )
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        folder / "bin/python",
        "install",
        "--no-deps",
        "--no-index",
    ]
    subprocess.run([*install, *folder.glob("*.whl")], check=True)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder


def shell(installed, script, folder):
    variables = {**os.environ, "PATH": f"{installed / 'bin'}:{os.environ['PATH']}", "PYTHONPATH": ""}
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_runs_a_campaign_in_an_empty_folder(installed, tmp_path):
    package = Path(shell(installed, "python -c 'import evolve; print(*evolve.__path__)'", tmp_path).strip())
    assert package.is_relative_to(installed) and (package / "py.typed").is_file()
    script = "evolve run softmax --device cpu --evals 1; evolve report runs/softmax; evolve init mine"
    shell(installed, f"{script}; evolve export runs/softmax -o fast.py", tmp_path)
    assert all((tmp_path / one).is_file() for one in ("runs/softmax/report.html", "mine/seed.py", "fast.py"))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("lin", ["lineage"]), ("run soft", ["softmax", "softmax_fp32"]), ("run x --min", ["--minutes"])],
)
def test_bash_completes_commands_problems_and_flags(installed, tmp_path, typed, offered):
    script = f"""
        eval "$(evolve --show-completion)"
        COMP_WORDS=(evolve {typed}) COMP_CWORD={len(typed.split())}
        _evolve_completion evolve
        echo "${{COMPREPLY[@]}}"
    """
    assert shell(installed, script, tmp_path).split() == offered


def test_help_loads_nothing_heavy():
    script = """
        import atexit, sys
        from evolve.cli import main
        atexit.register(lambda: print(*sys.modules))
        main()
    """
    loaded = set(python(script, "--help").split())
    heavy = {"torch", "numpy", "pydantic", "jinja2", "yaml", "asyncio", "ray", "evolve.core.records"}
    assert "typer" in loaded and not loaded & heavy


def test_it_tells_its_version():
    assert evolve("--version").stdout.startswith("evolve 0.")
