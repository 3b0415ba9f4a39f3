"""A campaign on a real cluster. Run as a script, this file is the part that lies inside the namespaces."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support.cluster import Cluster, can_isolate, isolated
from support.command import COMMAND
from support.toy import SEED

from evolve import Campaign


def test_nodes_die_and_join_in_mid_run_and_every_attempt_has_one_outcome(workspace):
    if not can_isolate():
        pytest.skip("needs network namespaces and iproute2")
    choices = ", ".join(map(str, range(200)))
    Path("toy/seed.py").write_text(SEED.replace("tune: 0, 1", f"tune: {choices}"))
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    done = subprocess.run(
        isolated([sys.executable, __file__]), env=variables, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stdout + done.stderr + Path("ray.log").read_text()
    assert "(raylet)" not in done.stdout
    records = list(Campaign("run").records())
    plans, attempts, evaluations = (
        Counter(one[key] for one in records if one["kind"] == kind)
        for kind, key in (("Plan", "id"), ("Attempt", "id"), ("Evaluation", "candidate"))
    )
    assert attempts == plans and {*attempts.values(), *evaluations.values()} == {1}
    assert len(evaluations) == len(attempts) >= 5
    assert Campaign("run").status().outcomes.keys() <= {"correct", "improved"}
    assert Cluster.address not in str(records)


def lose_both_first_nodes():
    cluster = Cluster(Path.cwd())
    first, second = cluster.add_node(), cluster.add_node()
    Path("islands.yaml").write_text(f"ray: {{address: '{cluster.address}'}}")
    command = [*COMMAND, "run", "toy/problem.py", "-o", "run", "--evals", "200"]
    run = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def await_line(*texts):
        for text in texts:
            assert any(print(line, end="", flush=True) or text in line for line in run.stdout), text

    await_line(" joins.", " tune ", " tune ")
    first.kill()
    cluster.add_node()
    await_line(" is lost", " joins.")
    second.kill()
    await_line(" is lost", " tune ", " tune ")
    run.terminate()
    await_line("Stopped: interrupted")
    assert run.wait() == 0


if __name__ == "__main__":
    lose_both_first_nodes()
