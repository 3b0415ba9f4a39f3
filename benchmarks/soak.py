"""Runs a CPU campaign against a faulty stand-in for an LLM, and looks for leaks.

python benchmarks/soak.py [MINUTES]

The command line, the SDKs, the builds and the judge are real. The stand-in stalls, drops connections, and
sends 429s, rubbish, and kernels that hang, crash, litter or fork.
"""

import ctypes
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path
from statistics import median

import yaml

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.command import COMMAND
from support.llm_server import KEY, LLMServer, Raw
from support.toy import PROBLEM, SEED

from evolve import Campaign

PR_SET_CHILD_SUBREAPER = 36
TIMEOUT = 3
MISDEEDS = {
    "hangs": "while True: pass",
    "hangs when warm": "self.calls = getattr(self, 'calls', 0) + 1; time.sleep(60 * (self.calls > 5))",
    "crashes": "ctypes.string_at(0)",
    "exits": "os._exit(3)",
    "is wrong": "x = x + 1",
    "litters": "open('litter', 'wb').write(bytes(1 << 20))",
    "forks": "os.fork() or time.sleep(600); 1 / 0",
    "is honest": "pass",
}
FAULTS = {
    "stalls": lambda: time.sleep(2 * TIMEOUT) or "Late.",
    "drops the connection": lambda: os.write(-1, b""),
    "429": lambda: Raw(429, {"error": {"message": "Slow down."}}, {"Retry-After": "1"}),
    "500": lambda: Raw(500, {"error": {"message": "Oops."}}),
    "HTML": lambda: Raw(200, "<html>A proxy's page</html>"),
    "rubbish": lambda: random.randbytes(5000).decode(errors="replace"),
}
sent = Counter()


class Server(LLMServer):
    def handle_error(self, request, address):
        """The connection is dropped."""


def answer(prompt):
    if random.random() < 0.3:
        sent[fault := random.choice(list(FAULTS))] += 1
        return FAULTS[fault]()
    if "JSON list" in prompt:
        return str([{"idea": f"Skip passes, way {random.random()}.", "tags": ["loops"]} for _ in range(3)])
    sent[kind := random.choice([*MISDEEDS, *["is honest"] * 4])] += 1
    source = re.sub("SHORTCUT = 1", f"SHORTCUT = {random.randrange(1, 10**6)}", SEED)
    source = source.replace("        out = torch", f"        {MISDEEDS[kind]}\n        out = torch")
    return f"```python\nimport ctypes, os, time\n{source}```"


def descendants():
    """The command line of each that is alive. Orphans come to us, so none is missed."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = stat.read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                parents[stat.parent] = Path("/proc", parent), stat.with_name("cmdline").read_text()
    found = {Path("/proc", str(os.getpid())): ""}
    while more := {
        one: line for one, (parent, line) in parents.items() if parent in found and one not in found
    }:
        found |= more
    return dict(list(found.items())[1:])


def measure(scratch):
    """Of the three lasting processes. A worker has its spawner's command line, but comes after it."""
    processes, figures = descendants(), {}
    for role, word in (("loop", "\0run\0"), ("judge", "fitness.judge"), ("spawner", "fitness.worker")):
        process = next(one for one, line in processes.items() if word in line)
        status = (process / "status").read_text()
        figures[f"{role}, MB"] = int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1e3
        figures[f"{role}, descriptors"] = len(list((process / "fd").iterdir()))
        figures[f"{role}, threads"] = int(re.search(r"Threads:\s*(\d+)", status)[1])
    size = sum(one.lstat().st_size for one in scratch.rglob("*"))
    return figures | {"processes": len(processes), "scratch, MB": size / 1e6}


def soak(folder, server, minutes):
    (scratch := folder / "scratch").mkdir()
    (folder / "problem.py").write_text(PROBLEM)
    (folder / "seed.py").write_text(SEED)
    models = {
        name: server.settings(name, timeout=TIMEOUT, wait="1h", concurrency=2)
        for name in ("gemini", "openai")
    }
    settings = {
        "llm": models,
        "islands": [{"name": name, "llm": name} for name in models],
        "mutators": {"ideate": {}, "rewrite": {"weight": 4}, "repair": {}, "tune": {}},
        "fitness": {"timeout": TIMEOUT},
    }
    (folder / "islands.yaml").write_text(yaml.safe_dump(settings))
    variables = {**os.environ, "TEST_KEY": KEY, "TMPDIR": str(scratch), "XDG_CACHE_HOME": str(scratch)}
    command = [*COMMAND, "run", "problem.py", "-o", "run", "--minutes", str(minutes)]
    samples = []
    with subprocess.Popen(command, cwd=folder, env=variables, stdout=sys.stderr) as run:
        while run.poll() is None:
            time.sleep(2)
            with suppress(OSError, StopIteration, TypeError):  # something ended while it was read
                samples.append(measure(scratch))
    time.sleep(1)
    left = [one.name for one in scratch.rglob("*")]
    print(f"Exit status {run.returncode}. Processes left: {descendants()}. In the scratch folder: {left}.")
    return samples


def main(minutes=30):
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    with tempfile.TemporaryDirectory() as folder, Server(answer) as server:
        server.lock = nullcontext()  # a stall holds up only its own request
        samples = soak(Path(folder), server, float(minutes))
        status = Campaign(Path(folder, "run")).status()
    print(
        f"Sent: {dict(sent)}\n{status.evaluations} evaluations, {status.replies} replies: {status.outcomes}"
    )
    print("Medians of each sixth of the run:")
    sixths = [samples[at * len(samples) // 6 : (at + 1) * len(samples) // 6] for at in range(6)]
    for name in samples[0]:
        print(f"{name:<22}", *(f"{median(one[name] for one in part):8.1f}" for part in sixths))


if __name__ == "__main__":
    main(*sys.argv[1:])
