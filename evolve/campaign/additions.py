"""Adds a user's own kernels and ideas.

A running campaign takes them up at once, and any other on its next run.
"""

from collections.abc import Sequence
from pathlib import Path

from evolve.backends import backend_of
from evolve.campaign.ask_tell import Receipt, store_told
from evolve.campaign.recorder import AttemptRecorder
from evolve.campaign.state import CampaignState
from evolve.config import needs_llm
from evolve.core.errors import UsageError, suggest
from evolve.core.outcomes import Outcome
from evolve.core.records import Attempt, Plan
from evolve.core.roles import role_of
from evolve.core.source import static_fault
from evolve.mutators import clean_idea
from evolve.population import Island
from evolve.store import Store

_MUTATOR = "manual"
_NO_IDEA = "A kernel of the user's."


def add(
    folder: Path,
    kernel: str | None,
    idea: str | None,
    tags: Sequence[str],
    parent: str | None,
    island: str | None,
    tokens: tuple[int, int] = (0, 0),
) -> Receipt:
    """Add a kernel, an idea or both.

    With a kernel, the idea describes it. Alone, it is implemented on the island's best kernel.
    `tokens` are those that an agent read and wrote for it.
    """
    if kernel is None and not (idea or "").strip():
        raise UsageError("give a kernel, an idea, or both")
    if kernel is None and parent:
        raise UsageError("an idea goes to its island's best kernel, so a parent goes only with a kernel")
    with Store.open(folder, write=True) as store:
        state = CampaignState.as_stored(store)
        recorder, described = AttemptRecorder(state), clean_idea(idea or _NO_IDEA, tags)
        with state.step():
            islands = [find_island(state, island)] if island else list(state.population.islands.values())
            if kernel is None:
                home = _home_for_idea(islands, described.tags)
                plan = recorder.numbered(Plan("", home.name, _MUTATOR, added=True))
                state.record(plan, Attempt(plan.id, Outcome.IDEAS, ideas=(described,)))
            else:
                parents = (state.history.find_candidate(parent).id,) if parent else ()
                home = _home_for_kernel(state, islands, kernel)
                plan = recorder.numbered(Plan("", home.name, _MUTATOR, parents, described, added=True))
                state.record(plan, recorder.candidate_or_duplicate(plan, kernel))
            if any(tokens):
                store_told(state, plan.id, kernel or described.text, tokens)
        return Receipt.of(state.history.outcome(plan.id))


def find_island(state: CampaignState, name: str) -> Island:
    """Return the island of that name, or raise UsageError."""
    islands = state.population.islands
    if name not in islands:
        raise UsageError(f"this campaign has no island '{name}'; {suggest(name, islands)}")
    return islands[name]


def _home_for_idea(islands: list[Island], tags: Sequence[str]) -> Island:
    def implements(island: Island) -> bool:
        return any(
            needs_llm(name, mutator) and role_of(name).implements_ideas
            for name, mutator in island.mutators.items()
        )

    if able := list(filter(implements, islands)):
        return max(able, key=lambda island: len(set(tags) & set(island.tags)))
    raise UsageError("no mutator there implements ideas; add edit or rewrite to the settings")


def _home_for_kernel(state: CampaignState, islands: list[Island], source: str) -> Island:
    if fault := static_fault(source):
        raise UsageError(f"that cannot be a kernel: {fault}")
    backend, device = backend_of(source).name, state.history.bench.device
    if not backend_of(source).runs_on(device):
        raise UsageError(f"that is a {backend} kernel, which cannot be timed on {device}")
    if home := next((island for island in islands if island.accepts(backend)), None):
        return home
    raise UsageError(f"that is a {backend} kernel, and no island there takes one")
