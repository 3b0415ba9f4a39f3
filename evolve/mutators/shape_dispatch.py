"""The mutator that merges kernels which win at different shapes into one dispatcher."""

from collections import defaultdict

from evolve.backends import BACKENDS
from evolve.config import MutatorSettings
from evolve.core.outcomes import Outcome
from evolve.core.records import Idea, Plan
from evolve.mutators.base import CampaignView, Mutation, MutationContext, Mutator
from evolve.mutators.dispatcher_source import write_dispatcher
from evolve.population import Island, Member, routes
from evolve.store import History

_FIRST_PAUSE, _LONGEST_PAUSE = 8, 64  # evaluations


class ShapeDispatchMutator(Mutator):
    """Writes a dispatcher. Its parents may come from several islands, so it makes its own plans."""

    def __init__(self) -> None:
        super().__init__("dispatch", MutatorSettings())
        self._routes: list[Member] = []  # of the latest plan: the kernel for each shape
        self._planned: set[tuple[str, ...]] = set()
        self._latest: str | None = None  # the attempt whose outcome is awaited
        self._pause = 0
        self._next_at = 0

    def plan(self, campaign: CampaignView) -> Plan | None:
        """Return a plan for a dispatcher, if one is due and an untried one promises a gain."""
        shapes, population = campaign.history.bench.shapes, campaign.population
        if len(shapes) == 1 or not self._is_due(campaign.history):
            return None
        islands = list(population.islands.values())
        for group in [[island] for island in islands] if population.has_isolated_islands else [islands]:
            members = [member for island in group for member in island.members]
            chosen = routes(members, [shape.weight for shape in shapes])
            if chosen and (ids := tuple(member.id for member in chosen)) not in self._planned:
                self._planned.add(ids)
                self._routes = chosen
                if plan := self._plan_on(group, campaign.history):
                    return plan
        return None

    def mutate(self, context: MutationContext) -> Mutation | None:
        parents, shapes = context.plan.parents, context.campaign.history.bench.shapes
        sources = [context.campaign.source_of(parent) for parent in parents]
        source = write_dispatcher(sources, [parents.index(member.id) for member in self._routes], shapes)
        if source is None or context.is_known(source):
            return None
        self._latest = context.plan.id
        return Mutation(source)

    def _is_due(self, history: History) -> bool:
        """Return whether to try a dispatcher now. Only one is in flight at a time.

        Each that loses doubles the pause, since noise keeps promising gains.
        """
        if self._latest in history.unfinished:
            return False
        if self._latest:
            won = history.outcome(self._latest).outcome is Outcome.IMPROVED
            self._pause = 0 if won else min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            self._latest, self._next_at = None, history.evaluations + self._pause
        return history.evaluations >= self._next_at

    def _plan_on(self, islands: list[Island], history: History) -> Plan | None:
        """Return a plan on an island that takes its language; if it can, the first parent's."""
        parents = self._parents_by_saving(history)
        language = min((member.candidate.backend for member in self._routes), key=list(BACKENDS).index)
        if not (homes := [island for island in islands if island.accepts(language)]):
            return None
        home = max(homes, key=lambda island: any(member.id == parents[0] for member in island.members))
        pairs = zip(self._routes, history.bench.shapes, strict=True)
        uses = "; ".join(f"{member.id} at {shape.label}" for member, shape in pairs)
        idea = Idea(f"Send each call to the kernel that is fastest there: {uses}.", (self.name,))
        return Plan("", home.name, self.name, tuple(parents), idea, added=True)

    def _parents_by_saving(self, history: History) -> list[str]:
        """Order the parents by the time that they save, since a lineage follows the first."""
        seed = history.times_us(history.seed())
        saved: dict[str, float] = defaultdict(float)
        for index, (member, shape) in enumerate(zip(self._routes, history.bench.shapes, strict=True)):
            before = seed[index] if seed else max(other.times_us[index] for other in self._routes)
            saved[member.id] += shape.weight * (before - member.times_us[index])
        return sorted(saved, key=lambda parent: -saved[parent])
