"""A function that is spread over a package becomes one file, which runs with the package gone."""

import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from evolve import UsageError
from evolve.bundling import Function

pytestmark = pytest.mark.quick

UTILS = "SCALE = 3\ndef times(x):\n    return SCALE * x\ndef unused():\n    raise SystemExit\n"
# Each case is pkg/ops.py, further files, and what f(2) gives.
CASES = {
    "relative": ("from .utils import times\ndef f(x): return times(x)", {}, 6),
    "absolute, renamed": ("from pkg.utils import times as t\ndef f(x): return t(x)", {}, 6),
    "through a module": ("from . import utils\ndef f(x): return utils.times(x) + utils.SCALE", {}, 9),
    "dotted": ("import pkg.utils\ndef f(x): return pkg.utils.times(x)", {}, 6),
    "inside a function": ("def f(x):\n    from .utils import times\n    return times(x)", {}, 6),
    "star": ("from .utils import *\ndef f(x): return times(x)", {}, 6),
    "handed on": (
        "from pkg import times\ndef f(x): return times(x)",
        {"pkg/__init__.py": "from . import utils\nfrom .utils import times\nprint(1 / 0)"},
        6,
    ),
    "same name twice": (
        "from .utils import times\nSCALE = 10\ndef f(x): return dict(SCALE=SCALE)['SCALE'] + times(x)",
        {},
        16,
    ),
    "hidden by a local": (
        "from . import utils\ndef f(x):\n    times = utils.times(x)\n    return times",
        {},
        6,
    ),
    "hides a built-in": (
        "from .other import g\ndef f(x): return max(x, 5) + g()",
        {"pkg/other.py": "def max(): return 100\ndef g(): return max()"},
        105,
    ),
    "one alias for two things": (
        "import math as m\nfrom .other import g\ndef f(x): return m.floor(2.5) + g()",
        {"pkg/other.py": "import operator as m\ndef g(): return m.neg(7)"},
        -5,
    ),
    "a fall-back": (
        "try:\n    from .utils import times\nexcept ImportError:\n    times = 0\ndef f(x): return times(x)",
        {},
        6,
    ),
    "a flag for an optional package": (
        "try:\n    import not_installed\n    BY = 3\nexcept ImportError:\n    BY = 2\nf = lambda x: BY * x",
        {},
        4,
    ),
    "a global that a call sets": (
        "def setup(by):\n    global BY\n    BY = by\nsetup(5)\ndef f(x): return BY * x",
        {},
        10,
    ),
    "a registry": (
        "T = []\ndef register(g): T.append(g)\n@register\ndef neg(x): return -x\ndef f(x): return T[0](x)",
        {},
        -2,
    ),
    "under src": ("from lib import g\ndef f(x): return g(x)", {"src/lib.py": "def g(x): return 7"}, 7),
    "a table that is filled in": (
        "from .utils import times\nT = {}\nT['a'] = times(1)\nT.update(b=4)\nf = lambda x: sum(T.values())",
        {},
        7,
    ),
    "a global counter": (
        "from .utils import times\nSCALE = 0\ndef f(x):\n    global SCALE\n    SCALE += 1\n"
        "    return times(SCALE) + len(f'{SCALE}')",
        {},
        4,
    ),
    "a class that copies a global": (
        "from .utils import times\nSCALE = 5\nclass C:\n    SCALE = SCALE\ndef f(x): return times(C.SCALE)",
        {},
        15,
    ),
    "circular": (
        "from .other import g\nBASE = 4\ndef f(x): return g(x)",
        {"pkg/other.py": "def g(x):\n    from .ops import BASE\n    return BASE + x"},
        6,
    ),
    "a sibling script": (
        "import loose\ndef f(x): return loose.g(x)",
        {"loose.py": "def g(x): return -x"},
        -2,
    ),
    "a demo and a recorder": (
        "import evolve\n@evolve.record\ndef f(x): return x\nf.save('no')\n"
        "if __name__ == '__main__':\n    f = 1",
        {},
        2,
    ),
    "CRLF, and no last line end": ("import math\r\n\r\ndef f(x):\r\n\treturn math.isqrt(9 * x * x)", {}, 6),
}


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"pkg/__init__.py": "", "pkg/utils.py": UTILS})


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(textwrap.dedent(text).encode())


def bundle(reference, **options):
    return Function(reference, "kernel", **options).as_model("ModelNew", "x", "x")


def run(source):
    exec(source, namespace := {"__name__": "candidate"})
    return namespace["ModelNew"]()(2)


@pytest.mark.parametrize("reference", ["pkg/ops.py:f", "pkg.ops:f"])
@pytest.mark.parametrize(("ops", "files", "expected"), CASES.values(), ids=CASES)
def test_the_file_stands_alone_and_computes_the_same(reference, ops, files, expected):
    write({"pkg/ops.py": ops, **files})
    source = bundle(reference)
    shutil.rmtree("pkg")
    assert run(source) == expected
    assert "unused" not in source
    assert "evolve" not in source


def test_comments_knobs_and_licences_are_kept_and_no_path_is(tmp_path):
    ops = (
        "# Copyright the authors.\n\nimport os, math\n\nB = 4  # tune: 4, 8\n# Why.\ndef f(x): return math.e"
    )
    write({"pkg/ops.py": ops + " * B"})
    source = bundle(f"{tmp_path}/pkg/ops.py:f")
    assert "# From pkg.ops.\n# Copyright the authors.\n" in source
    assert "B = 4  # tune: 4, 8\n# Why.\n" in source
    assert "import os" not in source
    assert str(tmp_path) not in source


def test_what_sets_a_library_up_is_kept_and_a_demo_is_not():
    lines = [
        "import torch, triton",
        "triton.set_allocator(print)",
        "@torch.library.custom_op('pkg::twice', mutates_args=())\ndef twice(x): ...",
        "def f(x): return torch.ops.pkg.twice(x)",
        "print(f('demo'))",
    ]
    write({"pkg/ops.py": "\n".join(lines)})
    source = bundle("pkg.ops:f")
    assert [line in source for line in lines[1:]] == [True, True, True, False]


def test_an_installed_package_is_brought_only_if_it_holds_the_kernel(monkeypatch):
    site = "env/site-packages"
    write({f"{site}/theirs/__init__.py": "raise SystemExit", f"{site}/theirs/ops.py": UTILS})
    write({"mine.py": "from theirs.ops import times\ndef f(x): return times(x)"})
    monkeypatch.syspath_prepend(Path(site).resolve())
    assert run(bundle("theirs.ops:times")) == 6
    assert "from theirs.ops import times" in bundle("mine.py:f")
    assert "from theirs.ops import times" in bundle("theirs.ops:times", bring=False)
    assert "theirs" not in sys.modules


@pytest.mark.parametrize(
    ("reference", "ops", "expected"),
    [
        ("pkg/ops.py", "", "must be given as FILE:FUNC"),
        ("none.py:f", "", "none.py does not exist"),
        ("nowhere.ops:f", "", "nowhere.ops is neither here nor installed"),
        ("pkg.none:f", "", "pkg.none has no Python source"),
        ("pkg/utils.py:timse", "", "no Python definition of 'timse'; did you mean 'times'"),
        ("pkg:utils", "", "is a module, not a function"),
        ("pkg/utils.py:SCALE", "", "is not a function"),
        ("pkg/ops.py:F", "class F: ...", "is a class"),
        ("pkg/ops.py:F.forward", "class F:\n    def forward(ctx, x): ...", "name F.apply"),
        ("pkg/ops.py:f", "def f(:", "pkg.ops is not valid Python: line 1"),
        (
            "pkg/ops.py:f",
            "from ._C import g\ndef f(x): return g(x)",
            "._C, which ops.py imports, has no Python",
        ),
        ("pkg/ops.py:f", "from . import utils\ndef f(x): return vars(utils)", "pkg.utils as a value"),
        ("pkg/ops.py:f", "from .ops import f", "no Python definition of 'f'"),
    ],
)
def test_what_cannot_be_brought_is_named(reference, ops, expected):
    write({"pkg/ops.py": ops})
    with pytest.raises(UsageError, match=expected):
        bundle(reference)
