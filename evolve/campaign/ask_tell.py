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
from evolve.core.records import Attempt, Idea, Prompt, Stage, Tool, Verdict
from evolve.fitness import drafts
from evolve.llm import Completion, Redactor
from evolve.store import Store, conversation
from evolve.utils.text import one_line

_LONGEST_REASON = 400
_MOST_TOKENS = 2**40
_NO_FINDINGS = "The compiler has nothing to report on this machine."


@dataclass(frozen=True)
class Question:
    """A prompt that waits for `tell`."""

    id: str
    parent: str | None
    island: str | None
    mutator: str
    prompt: str  # with the earlier turns of its conversation, if it has any
    continues: str | None  # the prompt before it in that conversation
    message: str | None  # what is new since that one's reply


@dataclass(frozen=True)
class Receipt:
    """What became of a reply or an addition."""

    outcome: Outcome
    candidate: str | None
    reason: str | None
    ideas: tuple[Idea, ...]
    verdict: Verdict | None  # if it was judged at once
    next: Question | None  # the conversation's next turn, if that needs no judge

    @classmethod
    def of(cls, result: Attempt, verdict: Verdict | None = None, next: Question | None = None) -> Self:
        """Return the receipt for an attempt."""
        return cls(result.outcome, result.candidate, result.reason, result.ideas, verdict, next)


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


def tell(folder: Path, attempt: str, reply: str, tokens: tuple[int, int] = (0, 0)) -> Receipt:
    """Store a reply with its input and output tokens, and apply it.

    A kernel that comes of it is built at once if it can be, and then waits for the next run's judge.
    """
    if too_large := excess(reply, REPLY_BYTES):
        raise UsageError(f"the reply {too_large}")
    with Store.open(folder, write=True) as store:
        state = CampaignState.as_stored(store)
        recorder = AttemptRecorder(state)
        with state.step():
            attempt = _find_unanswered(state, attempt)
            store_told(state, attempt, Redactor(*state.settings.llm.values())(reply), tokens)
        state.catch_up()
        result = recorder.apply_reply(attempt, _held_by_build(state, recorder, attempt))
        return Receipt.of(result, next=None if result.candidate else next_turn(state, attempt))


def skip(folder: Path, attempt: str, reason: str | None) -> Receipt:
    """End a prompt's attempt with no reply."""
    with Store.open(folder, write=True) as store:
        state = CampaignState.as_stored(store)
        with state.step():
            why = Redactor(*state.settings.llm.values())(reason or "") or "no reason was given"
            ended = Attempt(_find_unanswered(state, attempt), Outcome.SKIPPED, one_line(why, _LONGEST_REASON))
            state.record(ended)
        return Receipt.of(ended)


def next_turn(state: CampaignState, attempt: str) -> Question | None:
    """Store and return the turn that follows an attempt, if it has one."""
    turn = AttemptRecorder(state).start_next_turn(attempt)
    return _question(state, state.history.prompts[turn.id]) if turn else None


def store_told(state: CampaignState, attempt: str, text: str, tokens: tuple[int, int]) -> None:
    """Store a reply from outside, with the input and output tokens that it reports. Those have no price."""
    if wrong := [count for count in tokens if not 0 <= count < _MOST_TOKENS]:
        raise UsageError(f"a count of tokens cannot be {wrong[0]}")
    completion = Completion(text, input_tokens=tokens[0], output_tokens=tokens[1])
    usd = None if any(tokens) else 0.0
    AttemptRecorder(state).store_reply(attempt, completion, _external_name(state, attempt), usd)


def _find_unanswered(state: CampaignState, prefix: str) -> str:
    """Return the id of a prompt that is open to anyone, or raise UsageError."""
    attempt = state.history.find_prompt(prefix).attempt
    if attempt in state.history.replies:
        later = [plan.id for plan in state.history.unfinished.values() if plan.earlier == attempt]
        hint = f"; its conversation goes on at {later[0]}" if later else ""
        raise UsageError(f"the prompt {attempt} already has a reply{hint}")
    if attempt not in state.history.unfinished:
        raise UsageError(f"the prompt {attempt} was skipped; to hand in a kernel anyway, use `evolve add`")
    if llm := _assigned_llm(state, state.history.prompts[attempt]):
        raise UsageError(f"the prompt {attempt} is for llm '{llm}'; get one of your own from `evolve ask`")
    return attempt


def _held_by_build(state: CampaignState, recorder: AttemptRecorder, attempt: str) -> Attempt | None:
    """Build a reply's kernel, and return the attempt's end if the result goes back to the model.

    That takes a turn that is left. Otherwise the judge has the last word, since its compiler may differ.
    """
    history, plan = state.history, state.history.plans[attempt]
    conversations = state.population.island_of(plan).conversations
    report, source = recorder.read_reply(attempt)
    is_asked = bool(report and report.tool is Tool.BUILD and conversations.may_build(plan))
    if not (isinstance(source, str) and (is_asked or conversations.may_repair(plan))):
        return None
    earlier = history.outcome(plan.earlier or "").draft
    if earlier and state.store.text(earlier) == source:  # the model has seen this build, and stands by it
        return None
    built = drafts.build(source, history.problem, history.bench)
    if built and built.error and conversations.may_repair(plan):
        return Attempt(attempt, Outcome.REJECTED, f"{Stage.BUILD}: {built.error}")
    if built and not built.error and is_asked:
        return Attempt(attempt, Outcome.BUILT, "\n".join(built.findings) or _NO_FINDINGS)
    return None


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
    turns = conversation(state.store, state.history, plan.id)
    message = turns.messages[-1] if prompt.continues else None
    return Question(plan.id, parent, plan.island, plan.mutator, turns.as_text(), prompt.continues, message)
