"""A campaign's settings, each with its type, its default and the rules that tie it to others."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from evolve.backends import DEVICE_BACKENDS
from evolve.config.llm import Command, LLMSettings
from evolve.config.values import (
    ANY_CASE,
    NUMBER,
    Amount,
    Count,
    CountOrZero,
    Minutes,
    Names,
    Seconds,
    Section,
    Share,
    choice_or_plug_in,
    error_at,
    is_plug_in,
)
from evolve.core.errors import suggest
from evolve.core.records import COMPILED, MAX_SLOWDOWN, Precision
from evolve.core.roles import BUILT_IN_MUTATORS, SEED, TRANSLATE, Role, role_of
from evolve.utils.text import as_tag


class MutatorSettings(Section):
    """One entry under `mutators`."""

    weight: Amount = 1
    prompt: str | None = None
    python: str | None = None
    ideas: Count = 3
    branches: Count = 1
    tries: Count = 2
    turns: Count = 3


def _check_mutator(name: str, mutator: MutatorSettings) -> None:
    built_in = BUILT_IN_MUTATORS.get(name)
    if name in (SEED, TRANSLATE):
        raise error_at(name, "this name is reserved")
    if not (built_in or mutator.prompt or mutator.python):
        hint = suggest(name, BUILT_IN_MUTATORS)
        raise error_at(
            name, f"a mutator of your own needs a prompt file or python; for a built-in one, {hint}"
        )
    if built_in and not built_in.needs_llm and mutator.prompt:
        raise error_at(name, f"{name} calls no LLM, so it takes no prompt")
    if mutator.python and (mutator.prompt or built_in):
        raise error_at(name, "a python mutator needs a name of its own, and takes no prompt")
    if mutator.python and not is_plug_in(mutator.python):
        raise error_at(name, f"python should have the form module:name, not '{mutator.python}'")
    for owner, other in BUILT_IN_MUTATORS.items():
        if owner != name and (misplaced := mutator.model_fields_set.intersection(other.options)):
            raise error_at(name, f"'{min(misplaced)}' is a setting of {owner} alone")


def _check_mutators(mutators: dict[str, MutatorSettings]) -> dict[str, MutatorSettings]:
    for name, mutator in mutators.items():
        _check_mutator(name, mutator)
    roles = {role_of(name) for name, mutator in mutators.items() if mutator.weight}
    if roles <= {Role.IDEATE, Role.REPAIR, Role.REFINE}:
        raise ValueError("needs a mutator that changes a kernel, such as edit or tune, with a weight above 0")
    return mutators


Mutators = Annotated[dict[str, MutatorSettings], AfterValidator(_check_mutators)]


def _check_backend(name: str) -> str:
    names = [name for names in DEVICE_BACKENDS.values() for name in names]
    if name not in names:
        raise ValueError(f"should be one of {', '.join(names)}")
    return name


class IslandSettings(Section):
    """One entry under `islands`."""

    name: str = ""
    tags: tuple[Annotated[str, AfterValidator(as_tag)], ...] = ()
    size: Count = 16
    backend: Annotated[str, ANY_CASE, AfterValidator(_check_backend)] | None = None
    llm: Names = ()
    mutators: Mutators | None = None
    strategy: Annotated[Literal["evolve", "rounds", "climb", "sample"], ANY_CASE] = "evolve"
    selection: Annotated[str, choice_or_plug_in("greedy", "rank", "tournament", "best", "random")] = "greedy"
    lexicase: Share = 0.3
    designs: CountOrZero = 2
    patience: Count = 12
    follow_ups: CountOrZero = 3
    restart: CountOrZero = 24

    @model_validator(mode="after")
    def _check_strategy_keys(self) -> Self:
        if self.strategy != "evolve" and (
            unused := self.model_fields_set & {"designs", "follow_ups", "restart"}
        ):
            raise error_at(min(unused), f"has no effect with strategy: {self.strategy}")
        return self


def _name_islands(islands: tuple[IslandSettings, ...]) -> tuple[IslandSettings, ...]:
    if not islands:
        raise ValueError("needs at least one island")
    names = [island.name or f"island{number}" for number, island in enumerate(islands, 1)]
    for index, name in enumerate(names):
        if name in names[:index]:
            raise error_at(str(index), f"two islands are named '{name}'")
    return tuple(
        island.model_copy(update={"name": name}) for island, name in zip(islands, names, strict=True)
    )


class MigrationSettings(Section):
    """How often elites move between islands, how many, and where to."""

    every: Count = 1
    elites: Count = 1
    topology: Annotated[Literal["ring", "full", "none"], ANY_CASE] = "ring"


class FitnessSettings(Section):
    """How the judge checks and times kernels."""

    precision: Annotated[Precision, ANY_CASE] = "strict"
    timeout: Seconds = 60
    workers: Count | None = None
    min_own_share: Share = 0
    max_slowdown: Annotated[float, Field(ge=1, allow_inf_nan=False), NUMBER] = MAX_SLOWDOWN
    shared: bool = False


class RaySettings(Section):
    """The Ray cluster that judges kernels."""

    address: Annotated[str, Field(min_length=1)]
    gpu: str | None = None
    wait: Seconds = 600


class BudgetSettings(Section):
    """The limits at which a run stops."""

    evals: Count | None = None
    minutes: Minutes | None = None
    usd: Amount | None = None
    tokens: Count | None = None
    replies: Count | None = None
    speedup: Annotated[float, Field(gt=0, allow_inf_nan=False), NUMBER] | None = None
    stall: Count | None = None


class HookSettings(Section):
    """The commands to run at a new best kernel, and when a run stops."""

    best: Command | None = None
    stop: Command | None = None


class Settings(Section):
    """The whole of islands.yaml."""

    seed: Annotated[int, NUMBER] = 0
    llm: dict[str, LLMSettings] = Field(default_factory=dict)
    notes: Names = ()
    mutators: Mutators = Field(
        default={name: MutatorSettings(weight=mutator.weight) for name, mutator in BUILT_IN_MUTATORS.items()}
    )
    islands: Annotated[tuple[IslandSettings, ...], AfterValidator(_name_islands)] = (
        IslandSettings(name="memory", tags=("memory-access", "latency-hiding", "fusion")),
        IslandSettings(name="compute", tags=("instructions", "tensor-cores", "occupancy", "loops")),
    )
    dispatch: bool = True
    baselines: dict[str, str] = Field(default_factory=dict)
    migration: MigrationSettings = MigrationSettings()
    fitness: FitnessSettings = FitnessSettings()
    ray: RaySettings | None = None
    budget: BudgetSettings = BudgetSettings()
    hooks: HookSettings = HookSettings()

    @model_validator(mode="after")
    def _check_island_llms(self) -> Self:
        for island in self.islands:
            for name in island.llm:
                if name not in self.llm:
                    hint = suggest(name, self.llm) if self.llm else "define it under llm"
                    raise error_at("islands", f"'{island.name}' uses the unknown llm '{name}'; {hint}")
                if len(island.llm) > 1 and not self.llm[name].is_called:
                    kind = self.llm[name].provider
                    raise error_at("islands", f"'{name}' has provider: {kind}, so it cannot share an island")
        return self

    @model_validator(mode="after")
    def _check_baseline_names(self) -> Self:
        if COMPILED in self.baselines:
            raise error_at("baselines", f"{COMPILED} is timed anyway; give yours another name")
        return self

    def mutators_of(self, island: IslandSettings) -> dict[str, MutatorSettings]:
        """Return an island's mutators that have a weight above 0, by name."""
        mutators = island.mutators or self.mutators
        return {name: mutator for name, mutator in mutators.items() if mutator.weight}

    def llms_of(self, island: IslandSettings) -> tuple[str, ...]:
        """Return the LLMs that answer an island's prompts. A replay answers none, since it has its own."""
        answering = [name for name, llm in self.llm.items() if llm.provider != "replay"]
        return tuple(name for name in dict.fromkeys(island.llm) if name in answering) or tuple(answering[:1])


def needs_llm(name: str, mutator: MutatorSettings) -> bool:
    """Return whether a mutator works by prompting an LLM."""
    return BUILT_IN_MUTATORS[name].needs_llm if name in BUILT_IN_MUTATORS else not mutator.python
