"""A real Ray cluster on one machine, with each node in namespaces of its own.

Ray probes public and cloud addresses whatever it is told, so this runs only where `isolated` has put it: in a
network that has no route out.
"""

import os
import secrets
import subprocess
import sys
from itertools import count
from pathlib import Path

_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_HEAD = "10.9.0.1"
_RAY = [sys.executable, "-m", "ray.scripts.scripts", "start", "--disable-usage-stats", "--block"]
_SMALL = ["--object-store-memory=80000000", "--num-gpus=0"]
# It waits for its link, and then covers the folders that it must not share with the head.
_NODE = """
read _
ip link set lo up && ip address add {address}/24 dev {link} && ip link set {link} up || exit
for folder in {hidden}; do mount -t tmpfs none $folder || exit; done
cd / && exec "$@"
"""


def isolated(command):
    return [*_UNSHARE, *["--map-root-user"] * (os.getuid() != 0), *command]


def can_isolate():
    probe = isolated(["sh", "-c", "ip link add one type veth peer name two && ip link add hub type bridge"])
    try:
        return subprocess.run(probe, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


class Cluster:
    """A Ray head, to which nodes can be added. It ends with the namespaces around it."""

    address = f"{_HEAD}:6379"

    def __init__(self, private):
        assert os.getpid() == 1 and not _ip("route"), "Ray may start only within `isolated`"
        self._numbers = count(2)
        self._log = Path(private, "ray.log").open("a")  # noqa: SIM115
        scratch = "/dev/shm"  # its sockets need short paths
        subprocess.run(["mount", "-t", "tmpfs", "none", scratch], check=True)
        self._hidden = f"{private} {scratch}"
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        for words in (
            "link set lo up",
            "link add hub type bridge",
            f"address add {_HEAD}/24 dev hub",
            "link set hub up",
        ):
            _ip(words)
        head = ["--head", f"--node-ip-address={_HEAD}", "--num-cpus=0", "--include-dashboard=false"]
        subprocess.run(
            [*_RAY[:-1], *_SMALL, *head, f"--temp-dir={scratch}"],
            stdout=self._log,
            stderr=self._log,
            check=True,
        )

    def add_node(self, *options):
        """Start a node, and return its process. Killing that ends every process of the node."""
        number = next(self._numbers)
        address, link = f"10.9.0.{number}", f"node{number}"
        script = _NODE.format(address=address, link=link, hidden=self._hidden)
        ray = [
            *_RAY,
            *_SMALL,
            f"--address={self.address}",
            f"--node-ip-address={address}",
            "--num-cpus=1",
            *options,
        ]
        node = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", script, "node", *ray],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
        )
        while Path(f"/proc/{node.pid}/ns/net").readlink() == Path("/proc/self/ns/net").readlink():
            pass
        _ip(f"link add port{number} type veth peer name {link} netns {node.pid}")
        _ip(f"link set port{number} master hub up")
        node.stdin.close()
        return node


def _ip(words):
    return subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True).stdout
