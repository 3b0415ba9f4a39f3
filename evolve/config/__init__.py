"""Reads islands.yaml into typed settings."""

from evolve.config.llm import LLMSettings
from evolve.config.reading import read_settings, validate
from evolve.config.schema import (
    BudgetSettings,
    FitnessSettings,
    HookSettings,
    IslandSettings,
    MutatorSettings,
    RaySettings,
    Settings,
    needs_llm,
)
from evolve.config.storing import for_storage
from evolve.config.values import is_plug_in

__all__ = [
    "BudgetSettings",
    "FitnessSettings",
    "HookSettings",
    "IslandSettings",
    "LLMSettings",
    "MutatorSettings",
    "RaySettings",
    "Settings",
    "for_storage",
    "is_plug_in",
    "needs_llm",
    "read_settings",
    "validate",
]
