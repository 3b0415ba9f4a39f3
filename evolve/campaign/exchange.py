"""Ask and tell: prompts go out, and anything may answer them. Neither needs a device."""

from dataclasses import dataclass
from pathlib import Path

from evolve.campaign.state import State
from evolve.campaign.workshop import Workshop
from evolve.errors import UsageError
from evolve.llm import Completion
from evolve.records import Idea, Outcome, Prompt
from evolve.store import Store


@dataclass(frozen=True)
class Question:
    id: str
    parent: str | None
    island: str | None
    mutator: str
    prompt: str


@dataclass(frozen=True)
class Receipt:
    outcome: Outcome
    candidate: str | None
    reason: str | None
    ideas: tuple[Idea, ...]


def ask(folder: Path, count: int) -> list[Question]:
    """Up to `count` unanswered prompts: those already written, oldest first, then new ones."""
    if count < 1:
        raise UsageError(f"ask for at least 1 prompt, not {count}")
    with Store.open(folder, write=True) as store:
        state = State(store)
        workshop = Workshop(state)
        with state.step():
            while len(_unanswered(state)) < count:
                islands = sorted(
                    state.population.islands.values(),
                    key=lambda one: (not one.has_ideas_waiting, one.attempts.total() - one.attempts["tune"]),
                )
                if not any(workshop.start(island, None, llm=True, tune=False) for island in islands):
                    break
        return [_question(state, prompt) for prompt in _unanswered(state)[:count]]


def tell(folder: Path, attempt: str, reply: str) -> Receipt:
    """Store a reply and apply it. A kernel that comes of it waits for the next run's judge."""
    with Store.open(folder, write=True) as store:
        state = State(store)
        workshop = Workshop(state)
        with state.step():
            attempt = state.history.find_prompt(attempt).attempt
            if attempt in state.history.replies:
                raise UsageError(f"the prompt {attempt} already has a reply")
            if llm := _answerer(state, state.history.prompts[attempt]):
                raise UsageError(
                    f"the prompt {attempt} is for llm '{llm}'; get one of your own from `evolve ask`"
                )
            workshop.keep_reply(attempt, Completion(reply), _external_name(state, attempt), usd=0.0)
        result = workshop.take_reply(attempt)
    return Receipt(result.outcome, result.candidate, result.reason, result.ideas)


def _unanswered(state: State) -> list[Prompt]:
    history = state.history
    prompts = (
        history.prompts[one] for one in history.unfinished if history.outcome(one).outcome is Outcome.WAITING
    )
    return [prompt for prompt in prompts if not _answerer(state, prompt)]


def _answerer(state: State, prompt: Prompt) -> str | None:
    """The model that a run will send this prompt to. If it has left the settings, anyone may answer."""
    if not state.settings.llm:
        return prompt.llm
    model = state.settings.llm.get(prompt.llm or "")
    return prompt.llm if model and model.provider != "external" else None


def _external_name(state: State, attempt: str) -> str:
    island = state.population.home_of(state.history.plans[attempt])
    model = state.settings.llm.get(state.settings.llm_of(island.settings) or "")
    return model.model if model and model.model and model.provider == "external" else "external"


def _question(state: State, prompt: Prompt) -> Question:
    plan = state.history.plans[prompt.attempt]
    parent = plan.parents[0] if plan.parents else None
    return Question(plan.id, parent, plan.island, plan.mutator, state.store.text(prompt.text))
