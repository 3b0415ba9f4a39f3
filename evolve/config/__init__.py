"""islands.yaml as typed settings."""

from evolve.config.reading import read_settings, validate
from evolve.config.schema import (
    BudgetSettings,
    FitnessSettings,
    IslandSettings,
    LLMSettings,
    MigrationSettings,
    MutatorSettings,
    Settings,
)

__all__ = [
    "BudgetSettings",
    "FitnessSettings",
    "IslandSettings",
    "LLMSettings",
    "MigrationSettings",
    "MutatorSettings",
    "Settings",
    "read_settings",
    "validate",
]
