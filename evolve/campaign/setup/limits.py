"""Decides a run's limits. Those on spending stay with a campaign until the user changes them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from evolve import config
from evolve.config import BudgetSettings, Settings
from evolve.core.records import Setup
from evolve.store import Store

SPENDING_LIMITS = ("usd", "tokens", "replies")
_DEFAULT_EVALS = 200


def resolve(flags: Mapping[str, float | None], settings: Settings, earlier: Setup | None) -> BudgetSettings:
    """Return each limit from its flag, else a changed setting, else the earlier run, else the settings."""
    limits = settings.budget.model_dump(exclude_none=True)
    if earlier:
        before = earlier.settings.get("budget") or {}
        kept = {
            name: before[name] for name in SPENDING_LIMITS if before.get(name) is not None
        } | earlier.limits
        limits |= {
            name: limit for name, limit in kept.items() if limits.get(name) in (None, before.get(name))
        }
    limits |= {name: value for name, value in flags.items() if value is not None}
    if limits.keys() <= {"speedup"}:  # a target may never be reached
        limits["evals"] = _DEFAULT_EVALS
    return config.validate({"budget": limits}, "").budget


def on_spending(limits: BudgetSettings) -> dict[str, float]:
    """Return the limits on dollars, tokens and replies that are set."""
    return {name: limit for name, limit in limits if name in SPENDING_LIMITS and limit is not None}


def keep_limits(folder: Path, limits: BudgetSettings) -> None:
    """Store new limits in a campaign that is one of many, and so may not get a run of its own now."""
    if Store.exists(folder):
        with Store.open(folder, write=True) as store, store.transaction():
            if (setup := store.latest(Setup)).limits != on_spending(limits):
                store.append(replace(setup, limits=on_spending(limits)))
