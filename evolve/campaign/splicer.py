"""Offers the judge a dispatcher, where different kernels win different shapes."""

from collections import defaultdict

from evolve.backends import backend_of
from evolve.campaign.recorder import AttemptRecorder
from evolve.campaign.state import CampaignState
from evolve.core.outcomes import Outcome
from evolve.core.records import Candidate, Idea, Plan
from evolve.mutators import write_dispatcher
from evolve.population import Island, Member, routes

_MUTATOR = "dispatch"
_FIRST_PAUSE, _LONGEST_PAUSE = 8, 64


class Splicer:
    def __init__(self, state: CampaignState, recorder: AttemptRecorder) -> None:
        self._state = state
        self._history = state.history
        self._recorder = recorder
        self._offered: set[tuple[str, ...]] = set()
        self._latest: str | None = None  # its attempt
        self._pause = 0  # evaluations
        self._next_at = 0

    def start(self) -> Candidate | None:
        shapes, population = self._history.bench.shapes, self._state.population
        if len(shapes) == 1 or not self._state.settings.dispatch or not self._is_due():
            return None
        islands = list(population.islands.values())
        for group in [[island] for island in islands] if population.are_apart else [islands]:
            chosen = routes(
                [one for island in group for one in island.members], [one.weight for one in shapes]
            )
            if chosen and (ids := tuple(one.id for one in chosen)) not in self._offered:
                self._offered.add(ids)
                if candidate := self._offer(chosen, group):
                    self._latest = candidate.plan.id
                    return candidate
        return None

    def _is_due(self) -> bool:
        """One is judged at a time. Each that loses doubles the pause, as noise promises endless gains."""
        if self._latest in self._history.unfinished:
            return False
        if self._latest:
            won = self._history.outcome(self._latest).outcome is Outcome.IMPROVED
            self._pause = 0 if won else min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            self._latest, self._next_at = None, self._history.evaluations + self._pause
        return self._history.evaluations >= self._next_at

    def _offer(self, chosen: list[Member], islands: list[Island]) -> Candidate | None:
        shapes, parents = self._history.bench.shapes, self._by_saving(chosen)
        sources = [self._state.source_of(parent) for parent in parents]
        source = write_dispatcher(sources, [parents.index(one.id) for one in chosen], shapes)
        if source is None or not (homes := [one for one in islands if one.accepts(backend_of(source).name)]):
            return None
        home = max(homes, key=lambda island: any(one.id == parents[0] for one in island.members))
        uses = "; ".join(f"{one.id} at {shape.label}" for one, shape in zip(chosen, shapes, strict=True))
        idea = Idea(f"Send each call to the kernel that is fastest there: {uses}.", (_MUTATOR,))
        return self._recorder.offer(Plan("", home.name, _MUTATOR, tuple(parents), idea, added=True), source)

    def _by_saving(self, chosen: list[Member]) -> list[str]:
        """The lineage follows the first parent, so that is the one that saves the most time."""
        seed = self._history.times_us(self._history.seed())
        saved: dict[str, float] = defaultdict(float)
        for index, (member, shape) in enumerate(zip(chosen, self._history.bench.shapes, strict=True)):
            before = seed[index] if seed else max(one.times_us[index] for one in chosen)
            saved[member.id] += shape.weight * (before - member.times_us[index])
        return sorted(saved, key=lambda one: -saved[one])
