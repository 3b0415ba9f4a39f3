"""Runs the real campaign loop in a simulated world."""

import asyncio
import threading
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from evolve import Campaign
from evolve.campaign.setup.launch import run_campaign
from evolve.campaign.setup.request import RunRequest
from evolve.core.records import (
    RULES,
    Baseline,
    Bench,
    FailureKind,
    Inspection,
    KernelUse,
    Shape,
    Stage,
    Timing,
    Verdict,
)
from evolve.core.source import digest, fingerprint
from evolve.fitness.protocol import Evaluate, Sanitize, TimeBaseline
from simulation.clock import VirtualLoop

_CURRENT = ContextVar("simulation")
MODEL = {"provider": "simulation:complete", "model": "simulated", "price": {"input": 1, "output": 10}}
_SHAPE = Shape("default", "x: float16[4096, 4096]", 1, 100.0, 2**26, 0, 10.0)


async def complete(prompt, model):
    """The provider plug-in. Each reply is billed as 1,000 tokens in and 200 out."""
    simulation = _CURRENT.get()
    simulation.calls.append((asyncio.get_running_loop().time(), model, prompt))
    simulation.before_call(model)
    await asyncio.sleep(simulation.reply_seconds * simulation.world.rng.uniform(0.5, 1.5))
    return {"text": simulation.world.reply(prompt, model), "input_tokens": 1000, "output_tokens": 200}


class Simulation:
    """It is its own judge: it has the methods of `Pool`."""

    def __init__(
        self,
        folder,
        world,
        *,
        workers=1,
        reply_seconds=2.0,
        judge_seconds=0.1,
        hardware="a simulated GPU",
        real_time=False,
        seedless=False,
    ):
        self.folder = Path(folder)
        self.campaign = Campaign(self.folder / "campaign")
        self.world = world
        self.workers = workers
        self.reply_seconds = reply_seconds
        self.judge_seconds = judge_seconds
        self.bench = Bench(hardware, "cuda", hardware, {}, "strict", (_SHAPE,), _SHAPE.eager_us, rules=RULES)
        self._real_time = real_time
        self._seeds = [] if seedless else [self.folder / "seed.py"]
        self.stop = threading.Event()
        self.calls = []  # the time, the model and the prompt of each
        self.judged = []
        self.before_call = lambda model: None
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "seed.py").write_text(world.seed_kernel)

    def run(self, settings=None, *, problem="softmax", start_from=None, pilot=False, watch=None, **limits):
        """`settings` is a file, or a dict that gets the simulated model unless it names others."""
        if not isinstance(settings, Path):
            settings = {"llm": {"main": MODEL}, **(settings or {})}
        folder = self.campaign.folder
        spec = RunRequest(problem, folder, settings, self._seeds, None, limits, start_from, pilot).resolve()
        # The simulated judge cannot time the library's seeds or stored winners.
        spec = replace(spec, default_seeds=(), is_from_library=False)
        return self.play(run_campaign(spec, self.stop, self.open, watch))

    def play(self, coroutine):
        _CURRENT.set(self)
        with asyncio.Runner(loop_factory=None if self._real_time else VirtualLoop) as runner:
            return runner.run(coroutine)

    def open(self, problem, settings, device, samples):
        return nullcontext(self)

    def require(self, backend):
        """Nothing is built."""

    async def evaluate(self, source, incumbent=None, seed=None):
        self.judged.append(source)
        await asyncio.sleep(self.judge_seconds)
        true_us = self.world.true_us(source)
        if true_us is None:
            reason = "the problem's inputs: 312 of 524,288 outputs are NaN"
            return Verdict(False, Stage.SMOKE, reason, failure=FailureKind.WRONG)
        time_us, confirmed = self.world.measured(true_us), False
        if incumbent is None or time_us < 0.99 * incumbent.time_us:
            time_us = self.world.measured(true_us)
            confirmed = incumbent is None or time_us < 0.99 * incumbent.time_us
        timing = Timing("default", time_us, 0.99 * time_us, 1.01 * time_us, 9.5, 20, 2e3, None, 0.5, "memory")
        return Verdict(
            ok=True,
            time_us=time_us,
            speedup=_SHAPE.eager_us / time_us,
            timings=(timing,),
            confirmed=confirmed,
            tolerance_used=0.1,
            kernels=(KernelUse("kernel", time_us, 1, True, 32, 0, 1024),),
            own_share=1.0,
            peak_bytes=2**25,
            rules=RULES,
        )

    async def ask(self, request):
        match request:
            case TimeBaseline(name, source):
                times_us = (80.0,) * len(self.bench.shapes)
                return Baseline(self.bench.key, name, 80.0, None, times_us, source and digest(source))
            case Sanitize(source):
                return Inspection(fingerprint(source), self.bench.key)
            case Evaluate(source, incumbent, seed):
                return await self.evaluate(source, incumbent, seed)
        return request.abandoned(self.bench, "not simulated")
