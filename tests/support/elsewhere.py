"""Runs Python where evolve is not installed."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

_VARIABLES = {"HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
_START = """\
import importlib, pytest, torch
with pytest.raises(ImportError):
    import evolve.native
close = torch.testing.assert_close
"""


def without_evolve(code, folder, *, also_without=()):
    """-S leaves out the path file of an editable install."""
    path = [one for one in sys.path if one and not Path(one, "evolve/__init__.py").exists()]
    hiding = f"import sys\nsys.modules |= dict.fromkeys({also_without})\n"
    (script := Path(folder, "script.py")).write_text(hiding + _START + textwrap.dedent(code))
    done = subprocess.run(
        [sys.executable, "-S", script],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(path), **_VARIABLES},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
