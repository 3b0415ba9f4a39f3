"""Several judges behind one pool, with made-up nodes on a virtual clock."""

import asyncio
import pickle
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
from simulation.clock import VirtualLoop

from evolve.config import FitnessSettings, RaySettings
from evolve.core.errors import DeviceBusy, JudgeFailed, ProblemUnusable, UsageError
from evolve.core.records import Bench, FailureKind, Problem, Verdict
from evolve.fitness import Incumbent
from evolve.fitness.pool import cluster, local
from evolve.fitness.pool.judge_pool import JudgePool
from evolve.fitness.pool.node import JudgeSpec, NodeAbsent, NodeLost
from evolve.fitness.pool.registry import NodeRegistry
from evolve.fitness.protocol import Evaluate, JudgeInfo

pytestmark = pytest.mark.quick

BENCH = Bench("key", "cuda", "H100", {"PyTorch": "2.11"}, "strict", (), 100.0)
ELITE = Incumbent("50", 50.0)


class Card:
    """A kernel's source is its time. The kernel "666" kills its node, and "13" the judge."""

    has_device = True

    def __init__(self, name, *, slowness=1.0, bench=BENCH, busy=(0, 0), fault=None, workers=2, beside=None):
        self.name, self.slowness, self.busy, self.fault = name, slowness, busy, fault
        self.info = JudgeInfo(replace(bench, eager_us=100 * slowness), workers)
        self.done, self.is_closed = [], False
        self.host, self.machine = (
            (beside.host, beside.machine) if beside else (name, SimpleNamespace(is_dead=False))
        )

    async def open(self):
        self._require_fit()
        return self.info

    async def ask(self, request):
        source, incumbent = request.source, request.incumbent
        if self.machine.is_dead:
            raise NodeAbsent("it is gone")
        if source == "13":
            raise JudgeFailed("the judge failed")
        await asyncio.sleep(0.5)
        self.machine.is_dead |= source == "666"
        await asyncio.sleep(0.5)
        self._require_fit()
        time_us = float(source) * self.slowness
        self.done.append(source)
        return Verdict(
            True, time_us=time_us, confirmed=not incumbent or time_us < incumbent.time_us, notes=(self.name,)
        )

    def require(self, backend):
        """Nothing is built."""

    async def aclose(self):
        self.is_closed = True

    def _require_fit(self):
        if self.machine.is_dead:
            raise NodeLost("it died")
        if self.fault:
            raise self.fault
        if self.busy[0] <= now() < self.busy[1]:
            raise DeviceBusy("it is busy")


def now():
    return asyncio.get_running_loop().time()


def with_pool(cards, work, stop=None):
    async def main():
        registry = NodeRegistry(stop or threading.Event(), max_wait=100)
        for card in cards:
            registry.add(card)
        try:
            await registry.ready()
            await asyncio.sleep(0.1)
            return await work(JudgePool(registry), registry)
        finally:
            await registry.aclose()

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main())


def judging(*times):
    return lambda pool, _: asyncio.gather(*(pool.evaluate(str(one), ELITE) for one in times))


def test_every_card_screens_and_one_confirms_so_a_fast_card_makes_no_elite():
    cards = [Card("primary"), Card("fast", slowness=0.9), Card("slow", slowness=1.1)]
    times = [52, 48] * 6
    verdicts = with_pool(cards, judging(*times))
    assert all(card.done and card.is_closed for card in cards)
    assert [one.confirmed for one in verdicts] == [one < 50 for one in times]
    assert {(one.notes, one.time_us) for one in verdicts if one.confirmed} == {(("primary",), 48)}


def test_three_cards_do_three_times_the_work():
    async def seconds(pool, registry):
        began = now()
        await judging(*range(100, 160))(pool, registry)
        return pool.workers, round(now() - began)

    assert with_pool([Card("a")], seconds) == (2, 30)
    assert with_pool([Card(name) for name in "abc"], seconds) == (6, 10)


def test_a_kernel_that_keeps_killing_its_host_is_given_up_and_its_neighbours_are_not():
    cards = [Card(name) for name in "abcde"]
    cards = [one for card in cards for one in (card, *(Card(card.name * n, beside=card) for n in (2, 3, 4)))]
    killer, *others = with_pool(cards, judging(666, *range(100, 140)))
    assert killer.reason == "given up: its node or its judge died each of the 3 times that it ran"
    assert killer.failure is FailureKind.CRASH
    assert len({card.host for card in cards if card.machine.is_dead}) == 3
    assert all(one.ok for one in others)
    assert sorted(one for card in cards for one in card.done) == [str(one) for one in range(100, 140)]


def test_work_waits_for_a_new_host_but_not_for_ever():
    async def outage(pool, registry, seconds):
        registry.members[0].node.machine.is_dead = True
        asyncio.get_running_loop().call_later(seconds, registry.add, Card("new"))
        return await pool.evaluate("40", ELITE)

    assert with_pool([Card("a")], lambda *both: outage(*both, 90)).notes == ("new",)
    with pytest.raises(UsageError, match="no node of the cluster has been free for 100 s"):
        with_pool([Card("a")], lambda *both: outage(*both, 110))


def test_a_kernel_that_kills_judges_is_given_up_only_where_several_show_that():
    killer, other = with_pool([Card(name) for name in "abcd"], judging(13, 40))
    assert killer.reason.startswith("given up") and other.confirmed
    with pytest.raises(JudgeFailed):
        with_pool([Card("a")], judging(13))


@pytest.mark.parametrize("cards", [[], [Card("a", busy=(0, 90))], [Card("a", busy=(1, 90))]])
def test_an_interrupt_ends_the_wait_for_a_device(cards):
    (stop := threading.Event()).set()
    with pytest.raises(UsageError, match=r"interrupted|busy"):
        with_pool(cards, judging(40), stop)


def test_times_taken_under_another_programs_load_are_taken_again():
    for end, primary in ((50, "a"), (90, "b")):
        assert with_pool([Card("a", busy=(1, end)), Card("b")], judging(40))[0].notes == (primary,)
    assert with_pool([Card("a", busy=(1, 50))], judging(40))[0].confirmed
    assert with_pool([Card("a", busy=(0, 50))], judging(40))[0].confirmed
    for start in (0, 1):
        with pytest.raises(DeviceBusy):
            with_pool([Card("a", busy=(start, 1e9))], judging(40))


def test_a_node_that_is_unlike_the_first_or_broken_is_left_out_with_the_reason(caplog):
    other = Card("b", bench=replace(BENCH, key="other", hardware="A100"))
    cards = [Card("a"), other, Card("c", fault=UsageError("its disk is full"))]
    assert {one.notes for one in with_pool(cards, judging(*range(60, 70)))} == {("a",)}
    assert "without b: times from A100 with PyTorch 2.11 do not compare with those from H100" in caplog.text
    assert "without c: its disk is full" in caplog.text
    with pytest.raises(ProblemUnusable, match="void"):
        with_pool([Card(name, fault=ProblemUnusable("void")) for name in "ab"], judging())


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        (None, ["cuda:0", "cuda:2"]),
        ("cuda", ["cuda:0", "cuda:2"]),
        ("cuda:3,1,3", ["cuda:1", "cuda:3"]),
        ("cuda:1", ["cuda:1"]),
        ("cpu", ["cpu"]),
        ("cuda:0,1", "name those of one model: cuda:0 is H100, cuda:1 is A100"),
        ("cuda:0,4", "cuda:4 is missing: PyTorch finds 4"),
    ],
)
def test_a_machines_gpus_are_all_used_unless_their_models_differ(monkeypatch, device, expected):
    monkeypatch.setattr(local, "_has_several_gpus", lambda: True)
    monkeypatch.setattr(local, "gpu_names", lambda: ["H100", "A100"] * 2)
    if isinstance(expected, list):
        assert local.devices(device) == expected
    else:
        with pytest.raises(UsageError, match=expected):
            local.devices(device)


def test_a_cluster_gives_a_node_for_each_gpu_of_one_model(monkeypatch):
    def host(name, **resources):
        return {
            "Alive": name != "dead",
            "NodeID": name,
            "NodeManagerHostname": "host",
            "Resources": resources,
        }

    def discovered(gpu):
        nodes = []
        registry = SimpleNamespace(knows=lambda name: False, add=nodes.append)
        spec = JudgeSpec(Problem("", ""), FitnessSettings())
        asyncio.run(
            cluster._NodeDiscovery(ray, RaySettings(address="auto", gpu=gpu), spec, None)._add_new_nodes(
                registry
            )
        )
        return nodes

    h100, a100 = ({"GPU": 2, "CPU": 16, f"accelerator_type:{name}": 1} for name in ("H100", "A100"))
    ray = SimpleNamespace(
        nodes=lambda: [host("head", CPU=4), host("h", **h100), host("dead", **h100), host("a", **a100)]
    )
    monkeypatch.setattr(
        cluster, "_RayNode", lambda _, name, host, resources, arguments: (name, arguments[1:])
    )
    assert discovered("h100") == [(f"GPU {number} of host (h)", ("cuda", 7)) for number in (0, 1)]
    with pytest.raises(UsageError, match=r"set ray\.gpu to one of A100, H100"):
        discovered(None)


def test_a_ray_node_can_tell_its_version_and_be_sent_a_request():
    assert cluster._JudgeActor().version()
    request = Evaluate("source", ELITE)
    assert pickle.loads(pickle.dumps(request)) == request
