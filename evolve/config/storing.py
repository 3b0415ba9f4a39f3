"""Prepares settings to be stored in a campaign.

Commands are left out, because one may hold a key and must not run for whoever is sent the folder. Paths and
addresses are left out, because they tie the campaign to one machine.
"""

from typing import Any

from evolve.config.addresses import possible_keys
from evolve.config.schema import Settings

_PLACEHOLDERS = {"command": "withheld", "campaign": "withheld", "base_url": "https://withheld"}


def for_storage(settings: Settings) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return what the user set, and the names of the values that were withheld from it."""
    stored = settings.model_dump(mode="json", exclude_unset=True)
    withheld = [name for name in ("hooks", "ray") if stored.pop(name, None)]
    stored.pop("baselines", None)  # their sources are stored, and their paths are of no use elsewhere
    for name, model in stored.get("llm", {}).items():
        for key, placeholder in _PLACEHOLDERS.items():
            if key in model and (key != "base_url" or possible_keys(model[key])):
                model[key] = placeholder
                withheld.append(f"llm.{name}.{key}")
    return stored, tuple(withheld)
