"""Compares two prompts, or two settings files, in pairs of small campaigns from the same parents.

Attempts in one campaign build on each other, so only whole campaigns are independent samples.
"""

import logging
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, cast

from evolve import config, fitness
from evolve.campaign.llm_pool import LLMPool
from evolve.campaign.setup.interruptible import run_interruptibly
from evolve.campaign.setup.launch import OpenPool, RunResult, run_campaign
from evolve.campaign.setup.request import RunSpec
from evolve.campaign.setup.resolved_config import ResolvedConfig, read_nonempty
from evolve.campaign.setup.seeds import Seed
from evolve.config import BudgetSettings, MutatorSettings
from evolve.core.errors import UsageError
from evolve.core.records import Setup
from evolve.core.source import digest, fingerprint
from evolve.experiments.preview import mutator_for_file
from evolve.experiments.scoring import Comparison, score
from evolve.fitness import Pool
from evolve.fitness.protocol import Evaluate, Request
from evolve.fitness.wire import Result
from evolve.mutators import PromptRenderer
from evolve.problems import library
from evolve.store import History, Store

_FEWEST_PAIRS = 4
_TUNES = 4  # for each reply
# The mutators that put a prompt to the test, with weights that sum to 1.
_MUTATORS_FOR: dict[str, dict[str, float]] = {
    "edit": {"edit": 1},
    "rewrite": {"rewrite": 1},
    "ideate": {"ideate": 0.15, "edit": 0.85},
    "repair": {"edit": 0.5, "repair": 0.5},
}
_log = logging.getLogger("evolve")


@dataclass(frozen=True)
class ComparisonRequest:
    """The arguments of `evolve prompt compare`."""

    campaign: Path  # gives the problem and the parents
    names: tuple[str, str]
    spend: Mapping[str, float | None]  # for each side
    pairs: int = 8
    role: str | None = None
    settings: Path | None = None
    folder: Path | None = None
    device: str | None = None


def compare(request: ComparisonRequest) -> Comparison:
    """Run a comparison until it ends or the user interrupts it."""
    return run_interruptibly(
        lambda stop: run_comparison(request, stop, partial(fitness.open_pool, stop=stop))
    )


async def run_comparison(
    request: ComparisonRequest, stop: threading.Event, open_pool: OpenPool
) -> Comparison:
    """Run or resume the pairs of campaigns on one pool of judges, and score them."""
    limits = _limits(request)
    with Store.open(request.campaign) as store:
        history = History.of(store)
        elites = islice(
            cycle(history.elites(history.bench.key) or [history.find_candidate(None)]), request.pairs
        )
        parents = [Seed(elite.id, store.text(elite.source)) for elite in elites]
    configs = await _configs(request, history.setup, limits)
    key = digest([resolved.setup for resolved in configs], parents)[:6]
    name = f"{request.campaign.resolve().name}-compare-{key}"
    folder, device = (
        request.folder or request.campaign.resolve().parent / name,
        request.device or history.bench.device,
    )
    sides: list[list[RunResult]] = [[], []]
    samples = library.read_samples(request.campaign)
    async with open_pool(history.problem, configs[0].settings, device, samples) as pool:
        shared = nullcontext(_SharedPool(pool))
        for number, parent in enumerate(parents, 1):
            for letter, resolved, results in zip("ab", configs, sides, strict=True):
                _log.info(f"Pair {number} of {request.pairs}, side {letter}, from {parent.name}")
                left = _allowance(limits, number / request.pairs, results)
                spec = RunSpec(
                    history.problem,
                    folder / f"{letter}{number}",
                    _reseeded(resolved, number),
                    left,
                    device,
                    [parent],
                    samples=samples,
                )
                _require_same(spec)
                results.append(await run_campaign(spec, stop, lambda *_: shared))
                if not results[-1].is_over_budget or stop.is_set():
                    raise UsageError(
                        f"the comparison stopped early: {results[-1].reason}; the same command resumes it"
                    )
    return score(
        folder, request.names, [[(run.history, run.idea_stats) for run in results] for results in sides]
    )


def _limits(request: ComparisonRequest) -> BudgetSettings:
    given = {name: value for name, value in request.spend.items() if value is not None}
    if len(given) != 1 or not all(given.values()):
        raise UsageError("say what each side may spend, with one of --usd, --tokens and --replies")
    if request.pairs < _FEWEST_PAIRS:
        raise UsageError(f"an interval needs at least {_FEWEST_PAIRS} pairs, not {request.pairs}")
    limits = config.validate({"budget": given}, "").budget
    if limits.replies and limits.replies < request.pairs:
        raise UsageError(f"{request.pairs} pairs need at least {request.pairs} replies for each side")
    return limits


def _allowance(limits: BudgetSettings, share: float, earlier: Sequence[RunResult]) -> BudgetSettings:
    """Return a campaign's limit. What earlier ones left or overspent passes on, to keep the sides level."""
    [(name, total)] = limits.model_dump(exclude_none=True).items()
    spent = sum(run.history.used()[name] for run in earlier)
    return limits.model_copy(update={name: max(0, share * total - spent)})


async def _configs(request: ComparisonRequest, stored: Setup, limits: BudgetSettings) -> list[ResolvedConfig]:
    are_settings = {Path(name).suffix in (".yaml", ".yml") for name in request.names}
    if are_settings == {False}:
        base = ResolvedConfig.read(request.settings) if request.settings else ResolvedConfig.stored(stored)
        configs = [_for_prompt(base, name, request.role) for name in request.names]
    elif are_settings == {True} and not (request.settings or request.role):
        configs = [ResolvedConfig.read(Path(name)) for name in request.names]
    else:
        raise UsageError("compare two prompts, or two settings files; -c and --as go with prompts only")
    if configs[0].settings.fitness != configs[1].settings.fitness:
        raise UsageError("the two sides differ under fitness, so their times would not compare")
    for name, resolved in zip(request.names, configs, strict=True):
        async with LLMPool.connect(resolved.settings, limits, resolved.plugins()) as llm_pool:
            if (
                llm_pool.has_external
                or len(llm_pool.assigned) < len(resolved.settings.islands)
                or resolved.recording()
            ):
                raise UsageError(
                    f"{name}: every island needs a model that evolve can call, such as provider: command"
                )
            if limits.usd and any(endpoint.client.is_free for endpoint in llm_pool.endpoints.values()):
                raise UsageError(
                    f"{name}: a free model never reaches a dollar limit; use --tokens or --replies"
                )
    return configs


def _for_prompt(base: ResolvedConfig, prompt: str, role: str | None) -> ResolvedConfig:
    """Return settings with one island, which starts every attempt from the parent."""
    is_built_in = prompt in _MUTATORS_FOR
    role = prompt if is_built_in else mutator_for_file(Path(prompt), role)
    if role not in _MUTATORS_FOR:
        raise UsageError(
            f"a {role} prompt needs a whole search around it; compare two settings files instead"
        )
    mutators: dict[str, dict[str, Any]] = {
        name: {"weight": weight} for name, weight in _MUTATORS_FOR[role].items()
    }
    templates = {} if is_built_in else {prompt: read_nonempty(Path(prompt), "prompt file")}
    if templates:
        PromptRenderer(templates).check(role, MutatorSettings(prompt=prompt))
        mutators[role]["prompt"] = prompt
    island = {"name": "sample", "strategy": "sample", "llm": base.settings.islands[0].llm}
    changes = {"mutators": mutators | {"tune": {"weight": _TUNES}}, "islands": [island]}
    return base.changed(changes, templates)


def _reseeded(resolved: ResolvedConfig, number: int) -> ResolvedConfig:
    return resolved.changed(
        {"seed": resolved.settings.seed + number, "hooks": None}, resolved.setup.templates
    )


def _require_same(spec: RunSpec) -> None:
    if Store.exists(spec.folder):
        with Store.open(spec.folder) as store:
            history = History.of(store)
        seeds = {seed.id for seed in history.seeds} - {fingerprint(spec.given_seeds[0].source)}
        if seeds or history.setup != spec.config.setup or history.problem != spec.problem:
            raise UsageError(f"{spec.folder} holds something else; choose another folder with -o")


class _SharedPool(Pool):
    """One judge for all the campaigns. Their winners are samples, and need no baseline or sanitizer."""

    def __init__(self, pool: Pool) -> None:
        self.bench = pool.bench
        self._pool = pool

    @property
    def workers(self) -> int:
        return self._pool.workers

    def require(self, backend: str) -> None:
        self._pool.require(backend)

    async def ask(self, request: Request[Result]) -> Result:
        if isinstance(request, Evaluate):
            return cast(Result, await self._pool.ask(request))
        return request.abandoned(self.bench, "not done in a comparison")
