"""Money, time and faults, with a simulated model, judge and clock."""

import asyncio
import shutil

import pytest
from simulation import MODEL, Simulation, World
from simulation.designs import DesignWorld

from evolve import UsageError
from evolve.store import Store

REPLY_USD = 0.003
EDIT = {"mutators": {"edit": {}}}
ENDLESS_KNOB = f"UNUSED = 0  # tune: {', '.join(map(str, range(2000)))}\n"


def model(**more):
    return {"llm": {"main": {**MODEL, **more}}}


def down_between(simulation, start, end, which="simulated"):
    def before_call(name):
        if name == which and start <= simulation.calls[-1][0] < end:
            raise ConnectionError("down")

    simulation.before_call = before_call


@pytest.mark.parametrize(
    ("limit", "replies"), [({"usd": 0.1}, 33), ({"tokens": 25_000}, 20), ({"replies": 21}, 21)], ids=str
)
def test_spending_limits_hold_across_runs_with_many_calls_in_flight(simulation, limit, replies):
    simulation.run(model(concurrency=16), evals=10, **limit)
    for _ in range(2):
        ending = simulation.run(model(concurrency=16), **limit)
    assert len(simulation.calls) == replies
    assert "cannot pay for another reply" in ending.reason


def test_no_more_is_asked_for_than_the_evaluations_left_can_judge(simulation):
    simulation.run(model(concurrency=16), evals=7)
    assert simulation.campaign.status().evaluations == 7
    assert not {"pending", "waiting"} & set(simulation.campaign.status().outcomes)


def test_minutes_count_earlier_runs(simulation):
    for minutes in (1, 1, 1.5):
        assert "min is spent" in simulation.run(EDIT, minutes=minutes).reason
    assert 1.5 <= simulation.campaign.status().minutes < 1.6


def test_a_target_speedup_ends_the_run_and_the_next(simulation):
    assert "target of 1.2× PyTorch's speed is reached" in simulation.run(speedup=1.2).reason
    before = simulation.campaign.status()
    simulation.run(speedup=1.2)
    assert 1.2 <= before.best.speedup < 1.4
    assert simulation.campaign.status().attempts == before.attempts


def test_a_stall_is_counted_across_runs(simulation):
    simulation.world.true_us = lambda source: 100 if "TRICKS = []" in source else 200
    simulation.run(EDIT, evals=10)
    assert "in a row brought no new best" in simulation.run({**EDIT, **model(concurrency=1)}, stall=15).reason
    assert simulation.campaign.status().evaluations == 1 + 15


def test_dollars_are_paced_over_the_time_and_tune_fills_the_rest(simulation):
    (simulation.folder / "seed.py").write_text(ENDLESS_KNOB + World.seed_kernel)
    simulation.judge_seconds = 3
    status = simulation.run(minutes=10, usd=20 * REPLY_USD).history
    times = [time for time, _, _ in simulation.calls]
    assert [sum(start <= time < start + 150 for time in times) for start in (0, 150, 300, 450)] == [5] * 4
    assert status.evaluations * simulation.judge_seconds > 0.9 * 600


def test_filling_does_not_use_up_the_evaluations_before_the_dollars(simulation):
    (simulation.folder / "seed.py").write_text(ENDLESS_KNOB + World.seed_kernel)
    simulation.run({"mutators": {"edit": {}, "tune": {}}}, minutes=480, usd=30 * REPLY_USD, evals=100)
    assert len(simulation.calls) >= 28


def test_an_outage_pauses_the_model_while_tune_goes_on_and_its_prompts_are_sent_after(simulation, caplog):
    (simulation.folder / "seed.py").write_text(ENDLESS_KNOB + World.seed_kernel)
    simulation.judge_seconds = 2
    down_between(simulation, 10, 200)
    history = simulation.run(minutes=6).history
    assert "is paused for 1 min" in caplog.text
    assert "answers again" in caplog.text
    assert history.evaluations > 100
    failed = {prompt for time, _, prompt in simulation.calls if 10 <= time < 200}
    assert failed <= {prompt for time, _, prompt in simulation.calls if time >= 200}


def test_another_model_takes_over_the_prompts_of_one_that_is_paused(simulation):
    down_between(simulation, 0, 1e9, "a")
    models = {name: {**MODEL, "model": name} for name in "ab"}
    history = simulation.run({"llm": models, "islands": [{"llm": ["a", "b"]}], **EDIT}, evals=40).history
    assert history.evaluations == 40
    assert not history.unfinished


def test_with_nothing_else_to_do_an_outage_stops_the_run_and_the_next_sends_its_prompts(simulation):
    down_between(simulation, 0, 1e9)
    assert "llm 'main' is paused" in simulation.run(EDIT, evals=5).reason
    assert "ConnectionError" in simulation.campaign.status().stopped
    down_between(simulation, 0, 0)
    first = simulation.calls[0][2]
    simulation.calls.clear()
    assert not simulation.run(EDIT, evals=5).history.unfinished
    assert simulation.calls[0][2] == first


@pytest.mark.parametrize(("outage", "evaluations"), [(900, 5), (1e9, 1)])
def test_a_run_can_be_told_how_long_to_wait_for_its_model(simulation, outage, evaluations):
    down_between(simulation, 0, outage)
    assert simulation.run({**model(wait="30m"), **EDIT}, evals=5).history.evaluations == evaluations


def test_an_interrupt_does_not_sit_out_the_retries(simulation):
    def before_call(name):
        simulation.stop.set()
        raise ConnectionError

    simulation.before_call = before_call
    assert simulation.run({**model(concurrency=1), **EDIT}).reason == "interrupted"
    assert len(simulation.calls) == 1


def test_a_second_interrupt_is_recorded_as_one_and_its_requests_as_lost(simulation):
    def cancel_the_run(name):  # as `run_interruptibly` does
        if len(simulation.calls) == 3:
            next(task for task in asyncio.all_tasks() if task.get_coro().__name__ == "run_campaign").cancel()

    simulation.before_call = cancel_the_run
    with pytest.raises(asyncio.CancelledError):
        simulation.run({**model(concurrency=1), **EDIT})
    status = simulation.campaign.status()
    assert (status.stopped, status.lost_requests) == ("interrupted", 1)
    assert status.usd == pytest.approx(3 * REPLY_USD)


def test_a_model_that_only_gives_useless_replies_is_not_paid_for_ever(tmp_path):
    simulation = Simulation(tmp_path, World(prose=1))
    assert "25 replies in a row were useless" in simulation.run({**model(concurrency=1), **EDIT}).reason
    assert simulation.campaign.status().outcomes == {"unusable": 25, "correct": 1}


def test_calls_that_were_in_flight_at_a_crash_count_against_the_limit(simulation):
    def before_call(name):
        if len(simulation.calls) == 6:
            shutil.copytree(simulation.campaign.folder, "crashed")

    simulation.before_call = before_call
    simulation.run({**model(concurrency=1), **EDIT}, usd=10 * REPLY_USD)
    shutil.rmtree(simulation.campaign.folder)
    shutil.move("crashed", simulation.campaign.folder)
    simulation.run({**model(concurrency=1), **EDIT}, usd=10 * REPLY_USD)
    assert simulation.campaign.status().replies == 9


def test_a_disk_that_is_nearly_full_stops_the_run_once_the_replies_in_flight_are_stored(
    simulation, monkeypatch
):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=10**9 * (len(simulation.calls) < 10))
    )
    with pytest.raises(UsageError, match=r"is full.*make room"):
        simulation.run(evals=100)
    assert simulation.campaign.status().replies == len(simulation.calls) >= 10


@pytest.mark.parametrize("pages", range(12, 30, 3))
def test_a_write_that_fails_leaves_a_store_that_resumes(simulation, monkeypatch, pages):
    with monkeypatch.context() as patch:
        limit = f"PRAGMA max_page_count = {pages}"
        patch.setattr(Store, "_leave_write_ahead_mode", lambda store: store._db.execute(limit))
        with pytest.raises(UsageError, match="seems to be full"):
            simulation.run(evals=100)
    before = simulation.campaign.log()
    history = simulation.run(evals=60).history
    assert list(history.plans)[: len(before)] == [entry.id for entry in before]
    assert (history.evaluations, history.unfinished) == (60, {})


@pytest.mark.parametrize(
    "limits", [{"evals": 300}, {"usd": 0.6}, {"usd": 0.1, "minutes": 10}, {"minutes": 10}], ids=str
)
def test_a_pilot_foretells_the_campaign_and_its_attempts_count(simulation, limits):
    simulation.world = DesignWorld()  # in a landscape that is used up, most replies would be duplicates
    (simulation.folder / "seed.py").write_text(DesignWorld.seed_kernel)
    simulation.reply_seconds, simulation.judge_seconds = 20, 2
    pilot = simulation.run(pilot=True, **limits)
    projection = pilot.projection
    assert pilot.reason == "the pilot is over"
    assert projection.sampled_replies == len(simulation.calls) == 6
    history = simulation.run(**limits).history
    assert projection.minutes == pytest.approx(history.seconds / 60, rel=0.35)
    assert projection.usd == pytest.approx(history.usd, rel=0.35)
    assert projection.device_use == pytest.approx(2 * history.evaluations / history.seconds, rel=0.35)
