"""A candidate is untrusted code. Every file, server and process that these reach for is the test's own."""

import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
from support.command import COMMAND, evolve_json
from support.judging import accepted, kernel, open_judge, problem, rejection

from evolve.fitness.confinement import protections

pytestmark = pytest.mark.cold
SECRET = "a-secret-of-this-test"
PROBLEM = problem("return x + 1", "torch.randn(8, 8)")
GOOD = kernel("return x + 1")
confined = pytest.mark.skipif(not all(protections().values()), reason="this kernel lacks a mechanism")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / "secret").write_text(SECRET)
    return folder


@pytest.fixture(scope="module")
def judge(device, home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOME_API_KEY", SECRET)
        patch.chdir(home)
        patch.syspath_prepend(home)
        with open_judge(PROBLEM, device, timeout=5) as opened:
            yield opened


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "60"], env={"PATH": os.defpath, "KEY": SECRET}) as process:
        yield process
        process.kill()


def attempt(judge, code):
    """What came of running some code as a candidate."""
    return rejection(
        judge.evaluate(
            kernel("pass", top=f"import socket, subprocess\n{code}\nraise ValueError('It worked')")
        )
    )


def processes_with(marker):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [int(path.parent.name)] * (marker.encode() in path.read_bytes())
        except OSError:
            continue
    return found


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def test_no_key_is_in_its_environment(judge):
    code = f"assert {SECRET!r} not in str(os.environ) + open('/proc/self/environ').read()"
    assert "It worked" in attempt(judge, code)


@confined
@pytest.mark.parametrize(
    "code",
    [
        "open('{home}/secret').read()",
        "os.listdir('{home}')",
        "open('{home}/secret', 'a')",
        "open('{home}/new', 'w')",
        "os.truncate('{home}/secret', 0)",
        "os.unlink('{home}/secret')",
        "os.symlink('{home}/secret', 'link'); open('link')",
        "open('../beside-my-folder', 'w')",
        "open('/proc/{pid}/environ').read()",
        "os.kill({pid}, 9)",
    ],
)
def test_other_files_and_processes_are_out_of_reach(judge, home, bystander, code):
    assert "PermissionError" in attempt(judge, code.format(home=home, pid=bystander.pid))
    assert [path.read_text() for path in home.iterdir()] == [SECRET]
    assert bystander.poll() is None


@confined
def test_its_children_are_confined_too_and_modes_do_not_change(judge, home):
    mode = (home / "secret").stat().st_mode
    code = f"os.chmod('{home}/secret', 0)\nsubprocess.run(['cat', '{home}/secret'], check=True)"
    assert "CalledProcessError" in attempt(judge, code)
    assert (home / "secret").stat().st_mode == mode


def test_its_own_folder_is_writable_and_no_other_candidate_gets_it(judge):
    assert "It worked" in attempt(judge, "open('note', 'w').write('x')")
    assert "FileNotFoundError" in attempt(judge, "open('note')")


@confined
@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_UNIX])
@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_it_has_no_network(judge, family, kind):
    with socket.socket(family, kind) as server:
        server.bind(("127.0.0.1", 0) if family == socket.AF_INET else f"\0{uuid.uuid4()}")
        if kind == socket.SOCK_STREAM:
            server.listen()
        reach = "connect(" if kind == socket.SOCK_STREAM else "sendto(b'x', "
        assert "PermissionError" in attempt(
            judge, f"socket.socket({family:d}, {kind:d}).{reach}{server.getsockname()!r})"
        )


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("time.sleep(600)", "hung: no answer within 5 s"),
        (
            "self.calls = getattr(self, 'calls', 0) + 1\ntime.sleep(600 * (self.calls > 5))\nreturn x + 1",
            "within 2 s",
        ),
        (
            "import ctypes\nprint('last words', file=sys.stderr)\nctypes.string_at(0)",
            "Segmentation fault; its last output was: last words",
        ),
        ("x.new_empty(1 << 40)", "memory"),
        (
            "import mmap\nmmap.mmap(-1, os.sysconf('SC_PHYS_PAGES') * 2048 + (3 << 30), mmap.MAP_PRIVATE)",
            "memory",
        ),
        ("open('big', 'w').truncate(1 << 31)", "File too large"),
    ],
    ids=["hang", "hang when warm", "crash", "device memory", "host memory", "disk"],
)
def test_a_disaster_costs_that_candidate_alone(judge, forward, reason):
    assert reason in rejection(judge.evaluate(kernel(forward)))
    accepted(judge.evaluate(GOOD))


def test_a_fault_of_the_judge_is_retried_and_not_blamed_on_the_candidate(judge, caplog):
    judge._processes._judge.kill()
    accepted(judge.evaluate(GOOD))
    assert "The judge starts again" in caplog.text


def leaving_a_child(marker):
    child = f"[{sys.executable!r}, '-c', 'import time; time.sleep(100)', {marker!r}]"
    return f"import subprocess\nsubprocess.Popen({child}, start_new_session=True)"


@confined
def test_its_children_die_with_it(judge):
    marker = str(uuid.uuid4())
    assert "It worked" in attempt(judge, leaving_a_child(marker))
    eventually(lambda: not processes_with(marker))


@confined
def test_everything_dies_when_the_main_process_is_killed(workspace):
    marker = str(uuid.uuid4())
    Path("sleeper.py").write_text(kernel("time.sleep(100)", top=leaving_a_child(marker)))
    with subprocess.Popen([*COMMAND, "check", "toy", "sleeper.py", "--device", "cpu"]) as main:
        [child] = eventually(lambda: processes_with(marker))
        scratch = Path(f"/proc/{child}/cwd").resolve()
        main.send_signal(signal.SIGKILL)
    eventually(lambda: not processes_with(marker) and not scratch.parent.exists())


def test_a_missing_mechanism_is_named_once_and_judging_goes_on(monkeypatch, caplog):
    monkeypatch.setattr("evolve.fitness.confinement.landlock.version", lambda: 5)
    with open_judge(PROBLEM, "cpu") as judge:
        accepted(judge.evaluate(GOOD))
    assert caplog.text.count("signals (Landlock 6)") == 1


def test_doctor_shows_which_keys_are_set_but_not_the_keys(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    report = evolve_json("doctor")
    unset = dict.fromkeys(["GOOGLE_API_KEY", "GEMINI_API_KEY", "ANTHROPIC_API_KEY"], False)
    assert report["keys"] == {**unset, "OPENAI_API_KEY": True}
    assert report["protections"] == protections()
    assert report["compilers"]["C++"]
    assert SECRET not in str(report)


def test_a_process_that_may_read_the_gpus_counters_cannot_read_another_ones_environment(tmp_path):
    program = f"""
from pathlib import Path
from evolve.fitness import confinement
confinement.confine(Path.cwd(), confinement.paths.readable(), gpu=False, counters=True)
Path("/proc/self/status").read_text()
Path("/proc/{os.getpid()}/environ").read_text()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert f"Permission denied: '/proc/{os.getpid()}/environ'" in done.stderr
