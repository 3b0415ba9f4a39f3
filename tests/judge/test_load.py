"""Another program's work on the GPU."""

import subprocess
import sys
from contextlib import nullcontext
from itertools import chain, count, repeat
from types import SimpleNamespace

import pytest
import torch
from support.judging import problem
from support.toy import PROBLEM

from evolve.config import FitnessSettings
from evolve.core.errors import DeviceBusy
from evolve.core.records import Problem, Verdict
from evolve.fitness import Judge, checking
from evolve.fitness.judge import hardware, survey
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.timing import contention
from evolve.fitness.judge.timing.device_lock import DeviceLock
from evolve.problems.loading import LoadedProblem

CPU = torch.device("cpu")
TOY, COPY = Problem("toy", PROBLEM), f"{PROBLEM}\nModelNew = Model\n"
DISTURBED = [1, 1] + [2] * 9  # the looks before and after one timing
HOG = """
import sys, time, torch
matrix, end = torch.randn([int(sys.argv[1])] * 2, device="cuda"), time.time() + 120
(matrix @ matrix).sum().item()
print(flush=True)
while time.time() < end:
    (matrix @ matrix).sum().item()
"""


@pytest.mark.parametrize(
    ("looks", "then", "timings", "is_trusted"),
    [
        ([], 1, 1, True),
        ([2, 1, 2, 1, 2], 1, 1, True),
        ([2] * 40, 1, 1, True),
        ([], 2, 0, False),
        ([1, 1], 2, 1, False),
        (DISTURBED * 2, 1, 3, True),
        (DISTURBED * 3, 1, 3, False),
    ],
    ids=["idle", "flicker", "soon over", "all along", "from then on", "during two tries", "during each try"],
)
def test_a_timing_is_trusted_only_if_the_gpu_is_idle_before_and_after(
    monkeypatch, looks, then, timings, is_trusted
):
    monkeypatch.setattr(contention, "measure_slowdown", chain(looks, repeat(then)).__next__)
    monkeypatch.setattr(contention, "_SECONDS_TO_PASS", 60 if then == 1 else 0)
    tries = count(1)
    with nullcontext() if is_trusted else pytest.raises(DeviceBusy):
        assert (
            contention.ContentionMonitor(CPU, DeviceLock(CPU), is_on=True).undisturbed(tries.__next__)
            == timings
        )
    assert next(tries) == timings + 1


def test_a_second_survey_keeps_no_rate_that_was_measured_under_load(tmp_path, monkeypatch):
    loaded = LoadedProblem(problem("return x @ x", "torch.randn(64, 64)"), tmp_path, CPU)
    reference = Reference(loaded, loaded.shapes[0], "strict", 1 << 20)
    reference.eager_us = 1
    floors = []
    for seconds in (2, 1):
        monkeypatch.setattr(hardware, "_fastest", lambda *_, seconds=seconds: seconds)
        floors.append(survey.describe([reference], [], loaded, "strict", 0).shapes[0].floor_us)
    hardware.forget_rates()
    assert floors[0] == pytest.approx(2 * floors[1])


def test_the_wait_for_our_own_workers_does_not_use_up_the_patience_with_a_load(monkeypatch):
    clock, lock = SimpleNamespace(monotonic=lambda: 0), DeviceLock(CPU)

    def slow_wait():
        clock.monotonic = lambda: 60
        return nullcontext()

    monkeypatch.setattr(lock, "without_background_work", slow_wait)
    monkeypatch.setattr(contention, "time", clock)
    monkeypatch.setattr(contention, "measure_slowdown", chain(looks := iter([2] * 40), repeat(1)).__next__)
    contention.ContentionMonitor(CPU, lock, is_on=True).require_idle()
    assert not list(looks)


def test_check_on_a_busy_gpu_still_tells_right_from_wrong_but_confirms_no_time(monkeypatch):
    class Shared(nullcontext):
        bench = SimpleNamespace(device="cuda")

        def __init__(self, problem, settings, device, samples):
            if not settings.shared:
                raise DeviceBusy
            super().__init__(self)

        def evaluate(self, source):
            return Verdict(True, time_us=1.0, confirmed=True)

    monkeypatch.setattr(checking, "Judge", Shared)
    verdict = checking.check(TOY, COPY, FitnessSettings(), None, compile=False, sanitize=False)
    assert verdict.ok and not verdict.confirmed and "cannot be trusted" in verdict.notes[0]


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("size", ["8192", "256"], ids=["long kernels", "short kernels"])
def test_a_real_program_on_the_gpu_is_noticed_while_it_runs(size):
    with Judge(TOY, FitnessSettings(workers=1), "cuda") as judge:
        with subprocess.Popen([sys.executable, "-c", HOG, size], stdout=subprocess.PIPE) as hog:
            try:
                hog.stdout.readline()
                with pytest.raises(DeviceBusy, match="another program is using cuda:0"):
                    judge.evaluate(COPY)
            finally:
                hog.kill()
        assert judge.evaluate(COPY).confirmed
