"""Hands out prompts and takes in replies, so that anything may answer them. Neither needs a device."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from evolve.campaign.llm_pool import assignments
from evolve.campaign.recorder import AttemptRecorder
from evolve.campaign.setup.resolved_config import warn_of_edits
from evolve.campaign.state import CampaignState
from evolve.core.errors import UsageError
from evolve.core.limits import REPLY_BYTES, excess
from evolve.core.outcomes import Outcome
from evolve.core.records import Attempt, Idea, Prompt
from evolve.llm import Completion, Redactor
from evolve.store import Store


@dataclass(frozen=True)
class Question:
    """A prompt that waits for `tell`."""

    id: str
    parent: str | None
    island: str | None
    mutator: str
    prompt: str


@dataclass(frozen=True)
class Receipt:
    """What became of a reply or an addition."""

    outcome: Outcome
    candidate: str | None
    reason: str | None
    ideas: tuple[Idea, ...]

    @classmethod
    def of(cls, result: Attempt) -> Self:
        """Return the receipt for an attempt."""
        return cls(result.outcome, result.candidate, result.reason, result.ideas)


def ask(folder: Path, count: int) -> list[Question]:
    """Return up to `count` unanswered prompts: those already written, oldest first, then new ones."""
    if count < 1:
        raise UsageError(f"ask for at least 1 prompt, not {count}")
    with Store.open(folder, write=True) as store:
        state = CampaignState.as_stored(store)
        recorder = AttemptRecorder(state)
        warn_of_edits(state.history.setup)
        with state.step():
            while len(_unanswered(state)) < count:
                islands = sorted(
                    state.population.by_priority(prompting=True),
                    key=lambda island: not island.idea_queue.branches,
                )
                if not any(recorder.start_with_prompt(island, None) for island in islands):
                    break
        return [_question(state, prompt) for prompt in _unanswered(state)[:count]]


def tell(folder: Path, attempt: str, reply: str) -> Receipt:
    """Store a reply and apply it. A kernel that comes of it waits for the next run's judge."""
    if too_large := excess(reply, REPLY_BYTES):
        raise UsageError(f"the reply {too_large}")
    with Store.open(folder, write=True) as store:
        state = CampaignState.as_stored(store)
        recorder = AttemptRecorder(state)
        with state.step():
            attempt = state.history.find_prompt(attempt).attempt
            if attempt in state.history.replies:
                raise UsageError(f"the prompt {attempt} already has a reply")
            if llm := _assigned_llm(state, state.history.prompts[attempt]):
                raise UsageError(
                    f"the prompt {attempt} is for llm '{llm}'; get one of your own from `evolve ask`"
                )
            text = Redactor(*state.settings.llm.values())(reply)
            recorder.store_reply(attempt, Completion(text), _external_name(state, attempt))
        return Receipt.of(recorder.apply_reply(attempt))


def _unanswered(state: CampaignState) -> list[Prompt]:
    history = state.history
    prompts = (
        history.prompts[attempt]
        for attempt in history.unfinished
        if history.outcome(attempt).outcome is Outcome.WAITING
    )
    return [prompt for prompt in prompts if not _assigned_llm(state, prompt)]


def _assigned_llm(state: CampaignState, prompt: Prompt) -> str | None:
    """Return the LLM that a run will send this prompt to; None if anyone may answer it."""
    if not state.settings.llm or prompt.llm is None:
        return prompt.llm
    island = state.population.island_of(state.history.plans[prompt.attempt])
    names = assignments(state.settings, state.settings.llm).get(island.name, ())
    called = [name for name in names if state.settings.llm[name].is_called]
    return prompt.llm if prompt.llm in called else next(iter(called), None)


def _external_name(state: CampaignState, attempt: str) -> str:
    island = state.population.island_of(state.history.plans[attempt])
    llms = (state.settings.llm[name] for name in state.settings.llms_of(island.settings))
    return next((llm.model for llm in llms if llm.model and llm.provider == "external"), "external")


def _question(state: CampaignState, prompt: Prompt) -> Question:
    plan = state.history.plans[prompt.attempt]
    parent = plan.parents[0] if plan.parents else None
    return Question(plan.id, parent, plan.island, plan.mutator, state.store.text(prompt.text))
