"""The `tune` mutator."""

import math

from evolve.config import MutatorSettings
from evolve.core.knobs import Knobs, Setting
from evolve.mutators.base import Mutation, MutationContext, Mutator
from evolve.mutators.tuning.search import propose


class TuneMutator(Mutator):
    """Tries another setting of the parent's knobs, chosen from the times of those that were tried."""

    def __init__(self, name: str, settings: MutatorSettings) -> None:
        super().__init__(name, settings)
        self._knob_settings: dict[str, Setting] = {}  # a cache, by candidate

    def mutate(self, context: MutationContext) -> Mutation | None:
        campaign, history = context.campaign, context.campaign.history
        parent = history.candidates[context.plan.parents[0]]
        times = {}
        for candidate in history.by_structure[parent.structure]:
            if candidate not in self._knob_settings:
                self._knob_settings[candidate] = Knobs(campaign.source_of(candidate)).setting
            verdict = history.verdict(candidate)
            times[self._knob_settings[candidate]] = (verdict.time_us or math.inf) if verdict else None
        proposal = propose(campaign.source_of(parent.id), times, context.is_known, context.rng)
        return Mutation(*proposal) if proposal else None
