"""Campaigns on a real cluster. Run as a script, this file is the part that lies inside the namespaces."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support.cluster import Cluster, can_isolate, isolated
from support.command import COMMAND
from support.toy import CLOCKED_SEED

from evolve import Campaign


def test_nodes_die_and_join_in_mid_run_and_every_attempt_has_one_outcome(workspace):
    choices = ", ".join(map(str, range(200)))
    Path("toy/seed.py").write_text(CLOCKED_SEED.replace("tune: 0, 1", f"tune: {choices}"))
    require_one_outcome_each(campaign_of(lose_both_first_nodes))


@pytest.mark.gpu
@pytest.mark.alone
def test_a_head_that_sees_no_gpu_has_its_kernels_judged_on_a_nodes(workspace):
    campaign = campaign_of(lose_the_gpus_node)
    require_one_outcome_each(campaign)
    assert [one["device"] for one in campaign.records() if one["kind"] == "Bench"] == ["cuda"]
    assert campaign.status().best.speedup > 1


def campaign_of(story):
    if not can_isolate():
        pytest.skip("needs network namespaces and iproute2")
    path = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    done = subprocess.run(
        isolated([sys.executable, __file__, story.__name__]),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(path)},
        capture_output=True,
        text=True,
        timeout=400,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr + Path("ray.log").read_text()
    assert "(raylet)" not in done.stdout
    assert "SIGTERM" not in done.stderr  # Ray would take it for a crash, and end the run seconds later
    return Campaign("run")


def require_one_outcome_each(campaign):
    records = list(campaign.records())
    plans, attempts, evaluations = (
        Counter(one[key] for one in records if one["kind"] == kind)
        for kind, key in (("Plan", "id"), ("Attempt", "id"), ("Evaluation", "candidate"))
    )
    assert attempts == plans and {*attempts.values(), *evaluations.values()} == {1}
    assert len(evaluations) == len(attempts) >= 5
    assert campaign.status().outcomes.keys() <= {"correct", "improved"}
    assert Cluster.address not in str(records)


class Run:
    def __init__(self, *arguments):
        Path("islands.yaml").write_text(f"ray: {{address: '{Cluster.address}'}}")
        self._process = subprocess.Popen(
            [*COMMAND, "run", *arguments, "-o", "run", "--evals", "200"],
            env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            text=True,
        )

    def expect(self, *texts):
        for text in texts:
            assert any(print(line, end="", flush=True) or text in line for line in self._process.stdout), text

    def stop(self):
        self._process.terminate()
        self.expect("Stopped: interrupted")
        assert self._process.wait() == 0


def lose_both_first_nodes():
    cluster = Cluster(Path.cwd())
    first, second = cluster.add_node(), cluster.add_node()
    run = Run("toy/problem.py")
    run.expect(" joins.", " tune ", " tune ")
    first.kill()
    cluster.add_node()
    run.expect(" is lost", " joins.")
    second.kill()
    run.expect(" is lost", " tune ", " tune ")
    run.stop()


def lose_the_gpus_node():
    cluster = Cluster(Path.cwd())
    first = cluster.add_node("--num-gpus=1")
    run = Run("softmax", "--device", "cuda")
    run.expect(" tune ", " tune ")
    first.kill()
    cluster.add_node("--num-gpus=1")
    run.expect(" is lost", " joins.", " tune ", " tune ")
    run.stop()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
