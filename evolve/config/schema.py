"""Every setting, with its type, its default and the rules that tie it to others."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from evolve.errors import suggest
from evolve.records import Precision

BUILT_IN_MUTATORS = ("ideate", "edit", "rewrite", "crossover", "repair", "tune")
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    # YAML reads 1e3 as a string.
    return (
        float(value) if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE][-+]?\d+", value) else value
    )


def _duration(unit: str) -> BeforeValidator:
    def convert(value: Any) -> Any:
        if isinstance(value, str) and (match := re.fullmatch(r"(\d+\.?\d*) *(s|m|min|h|d)", value.lower())):
            return float(match[1]) * _SECONDS[match[2]] / _SECONDS[unit]
        return _number(value)

    return BeforeValidator(convert)


def _fault_at(key: str, message: str) -> PydanticCustomError:
    """An error that points at one key of the mapping being checked."""
    return PydanticCustomError("at_key", "{message}", {"key": key, "message": message})


_NUMBER = BeforeValidator(_number)
_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Count = Annotated[int, Field(gt=0), _NUMBER]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), _NUMBER]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), _duration("s")]
Minutes = Annotated[float, Field(gt=0, allow_inf_nan=False), _duration("min")]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {} if data is None else data
        for key in data:
            if key not in cls.model_fields:
                raise _fault_at(str(key), f"unknown setting; {suggest(str(key), cls.model_fields)}")
        return {key: value for key, value in data.items() if value is not None}


class Price(_Section):
    """US dollars for a million tokens."""

    input: Amount
    output: Amount


class LLMSettings(_Section):
    provider: Annotated[Literal["gemini", "openai", "external"], _ANY_CASE] = "gemini"
    model: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    temperature: Amount | None = None
    max_tokens: Count | None = None
    thinking: Annotated[int | str, _ANY_CASE] | None = None
    timeout: Seconds = 600
    concurrency: Count = 4
    price: Price | None = None

    @model_validator(mode="after")
    def _fits_provider(self) -> Self:
        if self.provider == "external" and (idle := self.model_fields_set - {"provider", "model"}):
            raise _fault_at(min(idle), "has no effect with provider: external")
        if self.provider == "openai" and not self.model:
            raise ValueError("provider: openai needs a model")
        if self.provider == "openai" and isinstance(self.thinking, int):
            raise _fault_at("thinking", "provider: openai takes a level such as low or high, not a number")
        if self.base_url and not re.match(r"https?://\S", self.base_url):
            raise _fault_at("base_url", "must start with http:// or https://")
        if self.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise _fault_at("api_key_env", "must be the upper-case name of a variable, not the key itself")
        return self


class MutatorSettings(_Section):
    weight: Amount = 1
    prompt: str | None = None
    ideas: Count = 3
    branches: Count = 2
    tries: Count = 2


def _check_mutators(mutators: dict[str, MutatorSettings]) -> dict[str, MutatorSettings]:
    owners = {"ideas": "ideate", "branches": "ideate", "tries": "repair"}
    for name, mutator in mutators.items():
        if name in ("seed", "translate"):
            raise _fault_at(name, "this name is reserved")
        if name not in BUILT_IN_MUTATORS and not mutator.prompt:
            hint = suggest(name, BUILT_IN_MUTATORS)
            raise _fault_at(name, f"a mutator of your own needs a prompt file; for a built-in one, {hint}")
        if name == "tune" and mutator.prompt:
            raise _fault_at(name, "tune calls no LLM, so it takes no prompt")
        for key in sorted(mutator.model_fields_set & owners.keys()):
            if owners[key] != name:
                raise _fault_at(name, f"'{key}' is a setting of {owners[key]} alone")
    if not any(mutator.weight for name, mutator in mutators.items() if name not in ("ideate", "repair")):
        raise ValueError("needs a mutator that changes a kernel, such as edit or tune, with a weight above 0")
    return mutators


Mutators = Annotated[dict[str, MutatorSettings], AfterValidator(_check_mutators)]


class IslandSettings(_Section):
    name: str = ""
    tags: tuple[Annotated[str, _ANY_CASE], ...] = ()
    size: Count = 16
    backend: Annotated[Literal["triton", "cuda", "cpp"], _ANY_CASE] | None = None
    llm: str | None = None
    mutators: Mutators | None = None
    selection: Annotated[Literal["rank", "tournament", "best", "random"], _ANY_CASE] = "rank"


def _name_islands(islands: tuple[IslandSettings, ...]) -> tuple[IslandSettings, ...]:
    if not islands:
        raise ValueError("needs at least one island")
    names = [island.name or f"island{number}" for number, island in enumerate(islands, 1)]
    for index, name in enumerate(names):
        if name in names[:index]:
            raise _fault_at(str(index), f"two islands are named '{name}'")
    return tuple(one.model_copy(update={"name": name}) for one, name in zip(islands, names, strict=True))


class MigrationSettings(_Section):
    every: Count = 10
    elites: Count = 1
    topology: Annotated[Literal["ring", "full", "none"], _ANY_CASE] = "ring"


class FitnessSettings(_Section):
    precision: Annotated[Precision, _ANY_CASE] = "strict"
    timeout: Seconds = 60
    workers: Count | None = None
    min_own_share: Annotated[float, Field(ge=0, le=1), _NUMBER] = 0


class BudgetSettings(_Section):
    evals: Count | None = None
    minutes: Minutes | None = None
    usd: Amount | None = None


class Settings(_Section):
    seed: Annotated[int, _NUMBER] = 0
    llm: dict[str, LLMSettings] = {}
    mutators: Mutators = {
        "ideate": MutatorSettings(),
        "edit": MutatorSettings(weight=5),
        "rewrite": MutatorSettings(),
        "crossover": MutatorSettings(),
        "repair": MutatorSettings(weight=3),
        "tune": MutatorSettings(weight=8),
    }
    islands: Annotated[tuple[IslandSettings, ...], AfterValidator(_name_islands)] = (
        IslandSettings(name="memory", tags=("memory-access", "latency-hiding", "fusion")),
        IslandSettings(name="compute", tags=("instructions", "tensor-cores", "occupancy", "loops")),
    )
    migration: MigrationSettings = MigrationSettings()
    fitness: FitnessSettings = FitnessSettings()
    budget: BudgetSettings = BudgetSettings()

    @model_validator(mode="after")
    def _islands_name_known_models(self) -> Self:
        for island in self.islands:
            if island.llm and island.llm not in self.llm:
                hint = suggest(island.llm, self.llm) if self.llm else "define it under llm"
                raise _fault_at("islands", f"'{island.name}' uses the unknown llm '{island.llm}'; {hint}")
        return self

    def mutators_of(self, island: IslandSettings) -> dict[str, MutatorSettings]:
        return {name: one for name, one in (island.mutators or self.mutators).items() if one.weight}

    def llm_of(self, island: IslandSettings) -> str | None:
        return island.llm or next(iter(self.llm), None)
