"""The variables of a template. `PromptContext` is everything that one can see."""

from dataclasses import dataclass

from evolve.core.records import Bench, Idea, KernelUse, Problem, Shape, Timing
from evolve.core.roles import Role, role_of


@dataclass(frozen=True)
class KernelSummary:
    """What a prompt sees of a parent or a mate."""

    id: str
    source: str
    time_us: float | None  # None if the judge rejected it
    timings: tuple[Timing, ...]
    ideas: tuple[Idea, ...]  # the latest that went into it, oldest first
    kernels: tuple[KernelUse, ...]
    peak_bytes: int | None
    tolerance_used: float | None
    unlisted_timings: tuple[Timing, ...] = ()  # at sizes within the ranges, which are given only roughly
    barred: str | None = None  # why it cannot win, however fast it is
    unsettled: str | None = None  # why its times cannot be trusted
    has_fixed_lines: bool = False  # outside its evolve blocks
    floor_shares: tuple[float | None, ...] = ()  # each shape's floor over its time; None if that was beaten
    diagnosis: tuple[str, ...] = ()  # what bounds it, in paragraphs
    tuning: tuple[str, ...] = ()  # how other settings of its knobs did


@dataclass(frozen=True)
class Sibling:
    """An idea that was tried, and its result."""

    idea: Idea
    result: str


@dataclass(frozen=True)
class Win:
    """A change that made another kernel faster."""

    idea: Idea
    gain: float
    diff: str  # whole; empty if that would be too long


@dataclass(frozen=True)
class FailedAttempt:
    """The failure that `repair` is asked to fix."""

    reason: str
    reply: str | None  # the reply that could not be applied; None if the parent is the failed kernel


@dataclass(frozen=True)
class DraftSummary:
    """A kernel that `tell` has built, and that the judge has not seen."""

    source: str
    report: str  # the compiler's error, or what it says of the kernels


@dataclass(frozen=True)
class DesignSummary:
    """A first kernel, with how far it and its descendants have come."""

    idea: Idea
    language: str
    time_us: float | None  # of the fastest
    is_confirmed: bool  # that time is from a second, longer timing
    failure: str | None  # of the first, if none has a time
    trials: int
    is_current: bool  # the parent belongs to it


@dataclass(frozen=True)
class Note:
    """What a reply left for later ones, with what then became of its kernel."""

    text: str
    result: str


@dataclass(frozen=True)
class Lesson:
    """An error that several replies ran into."""

    message: str
    count: int


@dataclass(frozen=True)
class Digest:
    """What the campaign has learnt."""

    designs: tuple[DesignSummary, ...] = ()
    trials: tuple[Sibling, ...] = ()  # on other kernels than the parent
    in_flight: tuple[str, ...] = ()
    notes: tuple[Note, ...] = ()
    lessons: tuple[Lesson, ...] = ()


@dataclass(frozen=True)
class PromptContext:
    """The variables of a template, which are also the first argument of a Python mutator."""

    problem: Problem
    bench: Bench
    backend: str
    tags: tuple[str, ...]  # the island's
    known_tags: tuple[str, ...]
    count: int  # how many ideas `ideate` asks for
    idea: Idea
    parent: KernelSummary | None = None
    mate: KernelSummary | None = None
    tried: tuple[Sibling, ...] = ()
    failure: FailedAttempt | None = None
    notes: tuple[str, ...] = ()
    wins: tuple[Win, ...] = ()
    promising: tuple[str, ...] = ()  # tags, sampled by their past results
    stalled: bool = False
    max_slowdown: float | None = None  # against the seed, at any one shape; None with no seed
    backends: tuple[str, ...] = ()  # the languages that a reply may be written in
    floors_us: tuple[float | None, ...] = ()  # by shape; None if PyTorch beats the estimate
    digest: Digest = Digest()
    keeps_idea: bool = False  # the idea is a user's, and so is to be tried as it is
    near_floor: bool = False  # the island's best kernel is
    tools: bool = False  # the conversation has a turn left for a timing
    builds: int = 0  # how often the result of `build` may come back for one kernel
    continued: bool = False  # the model sees the earlier turns of its conversation
    has_source: bool = False  # its last reply holds the whole of the current kernel
    draft: DraftSummary | None = None  # edits then apply to it, and not to the parent


def sample_context(mutator: str) -> PromptContext:
    """Return made-up variables, as a mutator would get them."""
    idea = Idea("An idea.", ("tag",))
    timed = KernelSummary(
        "0" * 12,
        "",
        2.0,
        (Timing("default", 2.0, 1.0, 3.0, 1.0, 20, 1.0, 1.0, 0.5, "memory", 1.0),),
        (idea,),
        (KernelUse("kernel", 2.0, 1, True, 32, 0, 0),),
        1,
        0.5,
        floor_shares=(0.5,),
        diagnosis=("A diagnosis.",),
        tuning=("BLOCK 1 → 2: 3.0 µs",),
    )
    bench = Bench("", "cuda", "a GPU", {}, "strict", (Shape("default", "", 1, 3.0, 1, 1, 1.0),), 3.0)
    return PromptContext(
        Problem("sample", ""),
        bench,
        "triton",
        idea.tags,
        idea.tags,
        3,
        idea,
        parent=timed,
        mate=timed if role_of(mutator) is Role.CROSSOVER else None,
        tried=(Sibling(idea, "slower"),),
        failure=FailedAttempt("A reason.", "A reply.") if role_of(mutator) is Role.REPAIR else None,
        notes=("A note.",),
        wins=(Win(idea, 1.1, "+a line"),),
        promising=idea.tags,
        max_slowdown=1.1,
        backends=("triton",),
        floors_us=(1.0,),
        digest=Digest(
            (DesignSummary(idea, "Triton", 2.0, True, None, 1, True),),
            (Sibling(idea, "slower"),),
            ("A new design: An idea.",),
            (Note("A note.", "2.0 µs."),),
            (Lesson("An error.", 2),),
        ),
    )
