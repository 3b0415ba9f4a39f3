"""The frozen records that a campaign's log is made of.

Field names are the storage format: a new field needs a default, and any other change a migration.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, NewType

from evolve.core.outcomes import Outcome
from evolve.core.roles import Role, role_of

DeviceKind = Literal["cpu", "cuda"]
Bound = Literal["memory", "compute"]
Precision = Literal["strict", "tf32", "half", "kernelbench"]

# The key of a long text in the store. Sources, prompts and replies stay on disk until needed.
TextId = NewType("TextId", str)

RULES = 2  # the version of the judge's rules; it rises whenever a kernel that passed might now fail
COMPILED = "torch.compile"  # the name of that baseline
MAX_SLOWDOWN = 1.1  # where the settings give none
CUT_OFF = "the reply was cut off at the token limit"  # stored as a reply's fault, so it never changes


class Stage(StrEnum):
    """The judge's stages, cheapest first."""

    STATIC = "static"
    BUILD = "build"
    SMOKE = "smoke"
    SHAPES = "shapes"
    STABILITY = "stability"
    DETERMINISM = "determinism"
    EDGES = "edges"
    RECORDED = "recorded"
    TIMING = "timing"
    VALUES = "values"  # for a would-be elite
    SANITIZER = "sanitizer"  # for a campaign's winner, and on request


class Tool(StrEnum):
    """What a reply may ask to have done with its kernel, and to be told the result of."""

    BUILD = "build"
    CHECK = "check"
    PROFILE = "profile"


class FailureKind(StrEnum):
    """How a rejected kernel failed. Code goes by this, and never by the text of the reason."""

    WRONG = "wrong"  # it ran, but gave wrong outputs or broke a rule
    ERROR = "error"  # it does not parse or compile, or raised an exception
    OUT_OF_MEMORY = "out of memory"
    INTERPRETER = "interpreter"  # Triton's interpreter raised an exception, which a GPU might not
    CRASH = "crash"  # its process died, or sent a malformed answer
    HANG = "hang"
    BUILD_TIMEOUT = "build timeout"


@dataclass(frozen=True, slots=True)
class Problem:
    """A problem file: the reference model and its inputs."""

    name: str
    source: str


@dataclass(frozen=True, slots=True)
class Setup:
    """The settings of a run, with the user's prompt files, so that a copy of the folder is complete."""

    settings: dict[str, Any]
    templates: dict[str, str]
    chosen: bool  # the user named these settings, so they outrank an islands.yaml that is merely found
    notes: tuple[str, ...] = ()  # the text of each file of notes
    withheld: tuple[str, ...] = ()  # the settings whose values are not stored
    baselines: dict[str, str] = field(default_factory=dict)  # the source of each, by name
    # These two are no part of the text that names a comparison's folder.
    limits: dict[str, float] = field(default_factory=dict, repr=False)  # on spending; they outlast a run
    file: str | None = field(default=None, repr=False)  # of the settings, from the campaign's folder


@dataclass(frozen=True, slots=True)
class Shape:
    """One timed shape of a problem, as the judge found it."""

    label: str
    signature: str
    weight: float
    eager_us: float
    bytes: int
    flops: int
    floor_us: float
    bound: Bound = "memory"
    overwrites: tuple[str, ...] = ()  # the inputs that the reference writes to
    traits: dict[str, str] = field(default_factory=dict)  # what tells it from the others, with the values
    cold_read_us: float | None = None  # the measured time of a call that only reads that many bytes


@dataclass(frozen=True, slots=True)
class UnlistedShape:
    """A timed shape from within the ranges. No record gives its sizes, so that no prompt can."""

    label: str
    weight: float
    eager_us: float


@dataclass(frozen=True, slots=True)
class Range:
    """The sizes that a dimension may take, both ends included."""

    low: int
    high: int
    step: int


@dataclass(frozen=True, slots=True)
class Bench:
    """Where and how a problem is measured. Times are comparable only under one key."""

    key: str
    device: DeviceKind
    hardware: str
    facts: dict[str, str]
    precision: Precision
    shapes: tuple[Shape, ...]
    eager_us: float
    ranges: dict[str, Range] = field(default_factory=dict)
    rules: int = 1
    unlisted: tuple[UnlistedShape, ...] = ()
    assumptions: tuple[str, ...] = ()  # what kernels may rely on in the inputs' values
    recorded_calls: int = 0  # that kernels are judged on
    untimed_shapes: int = 0  # listed with weight 0, and so only checked
    empty_call_us: float | None = None  # the measured time of a call that does nothing
    fixed_inputs: tuple[str, ...] = ()  # the paths of those that one ModelNew always gets the same


@dataclass(frozen=True, slots=True)
class Baseline:
    """The time of something beside eager PyTorch, or why it has none."""

    bench: str
    name: str
    time_us: float | None = None
    reason: str | None = None
    times_us: tuple[float, ...] = ()  # by shape
    source: str | None = None  # its hash
    speedup: float | None = None  # over eager PyTorch, from interleaved calls
    speedups: tuple[float, ...] = ()  # the same, by shape


@dataclass(frozen=True, slots=True)
class Idea:
    """A change to try on a kernel, in words, with the tags that its results are counted under."""

    text: str
    tags: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Plan:
    """The start of an attempt. Its id is the attempt's id."""

    id: str
    island: str | None  # None for a seed, which belongs to every island
    mutator: str
    parents: tuple[str, ...] = ()
    idea: Idea | None = None
    repairs: str | None = None  # the failed attempt that this one tries to mend
    repair_depth: int = 0
    follows: str | None = None  # the attempt whose structural idea this one tries to make pay
    added: bool = False  # not planned by an island: a user's, a dispatcher, or an inherited seed
    continues: str | None = None  # the attempt whose timing, or whose tool's result, this one takes back
    turn: int = 0  # how many timings its conversation has taken back
    builds: int = 0  # how many results of the tool `build`, since its last kernel
    on_draft: bool = False  # it edits the draft that the earlier turn left, and not its parent
    keeps_idea: bool = False  # its idea is a user's, which the model may not swap for its own
    resumes_design: bool = False  # the earlier turn was to write a new design, but left no candidate

    @property
    def role(self) -> Role:
        """What its mutator does in the search."""
        return role_of(self.mutator)

    @property
    def earlier(self) -> str | None:
        """The turn before this one in its conversation."""
        return self.repairs or self.continues

    @property
    def is_new_design(self) -> bool:
        """Whether it writes a kernel afresh."""
        return self.resumes_design or self.role in (Role.TRANSLATE, Role.REWRITE)


@dataclass(frozen=True, slots=True)
class Prompt:
    """The prompt of an attempt."""

    attempt: str
    text: TextId
    template: str  # its hash
    llm: str | None  # None: waits for `evolve tell`
    stable: int = 0  # this many of its first characters start every prompt, so a provider may cache them
    continues: str | None = None  # it is the next message after that attempt's prompt and reply


@dataclass(frozen=True, slots=True)
class Reply:
    """An LLM's answer to a prompt, with its cost."""

    attempt: str
    text: TextId
    model: str
    fault: str | None = None  # why the text cannot be trusted: blocked, cut off
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None  # None: the price is unknown
    llm: str | None = None  # the model's name in the settings; None if told or replayed

    @property
    def is_repairable(self) -> bool:
        """Whether a repair prompt could help. It cannot if the request was blocked, refused or lost."""
        return self.fault in (None, CUT_OFF)


@dataclass(frozen=True, slots=True)
class SelfReport:
    """What a reply says of its own kernel."""

    attempt: str
    idea: Idea | None = None  # that it carried out
    note: str | None = None  # for later attempts
    tool: Tool | None = None


@dataclass(frozen=True, slots=True)
class LostRequest:
    """A request that brought no reply but may have been billed. Its estimated cost counts as spent."""

    attempt: str
    reason: str
    usd: float
    tokens: int


@dataclass(frozen=True, slots=True)
class Candidate:
    """A kernel file that an attempt made."""

    id: str  # a hash of the code, up to comments and formatting
    plan: Plan
    source: TextId
    backend: str  # the name of its language
    structure: str  # shared by candidates that differ only in their knobs' values
    tunable: bool
    essence: str | None = None  # like the id, but blind to the comments and formatting of C++ too


@dataclass(frozen=True, slots=True)
class Timing:
    """The time on one shape, with its 95% interval."""

    shape: str
    time_us: float
    low_us: float
    high_us: float
    launch_us: float
    calls: int
    gb_per_s: float | None = None
    tflop_per_s: float | None = None
    roofline_share: float | None = None  # the shape's floor over this time
    bound: Bound | None = None
    slowdown: float | None = None  # this time over the seed's, where a campaign has several shapes
    eager_us: float | None = None  # from calls that were interleaved with these
    by_scale: tuple[tuple[float, float], ...] = ()  # each scale of the inputs with its µs, if those differ


@dataclass(frozen=True, slots=True)
class PairedGain:
    """Another kernel's time over this one's, from interleaved calls, with its 95% interval."""

    kernel: str
    ratio: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class KernelUse:
    """One kernel's part in a profiled call."""

    name: str
    time_us: float
    launches: int
    own: bool  # written in the candidate, and not a library's
    registers: int | None = None
    spilled_bytes: int | None = None  # local memory of each thread
    shared_bytes: int | None = None
    warning: str | None = None  # the CUDA assembler's, of a loss of speed


@dataclass(frozen=True, slots=True)
class Verdict:
    """The judge's finding on one kernel: why it is wrong, or how fast it is."""

    ok: bool
    stage: Stage | None = None
    reason: str | None = None
    time_us: float | None = None  # the weighted mean over the timings, the unlisted ones too
    speedup: float | None = None  # over eager PyTorch
    timings: tuple[Timing, ...] = ()
    confirmed: bool = False  # timed again in a new worker, where it beat the elite if there was one
    notes: tuple[str, ...] = ()
    tolerance_used: float | None = None  # the worst error over its limit; above 1 is a rejection
    kernels: tuple[KernelUse, ...] = ()  # at the shape that takes the most time, slowest first
    own_share: float | None = None  # of the kernels' time
    peak_bytes: int | None = None  # GPU memory that one call allocates
    baselines: tuple[Baseline, ...] = ()  # further ones, where `check` was asked for them
    probes: int = 0  # the unlisted shapes, within the problem's ranges, that it was checked at
    seed: str | None = None  # the seed that it was timed interleaved with, if any
    seed_timings: tuple[Timing, ...] = ()  # that seed's, from then
    rules: int = 1
    unlisted_timings: tuple[Timing, ...] = ()
    gains: tuple[PairedGain, ...] = ()  # over the seed and the elite, if it was timed beside them
    gaps: str | None = None  # an output that is a slice of a wider tensor; it is right, but cannot win
    unsettled_us: float | None = None  # the worker's time, if the judge's clock kept giving `time_us` instead
    assumptions: tuple[str, ...] = ()  # the bench's, if it met every case
    failure: FailureKind | None = None  # of a rejection
    at_unlisted_size: bool = False  # it was rejected at a size within the ranges that no shape lists


@dataclass(frozen=True, slots=True)
class Evaluation:
    """A candidate's verdict on a bench."""

    candidate: str
    bench: str
    verdict: Verdict


@dataclass(frozen=True, slots=True)
class Inspection:
    """compute-sanitizer's finding on a winner. A fault overturns its verdict."""

    candidate: str
    bench: str
    fault: str | None = None
    skipped: str | None = None  # why the tool could not judge


@dataclass(frozen=True, slots=True)
class Recheck:
    """A kernel's verdict from outside the search, under the rules of its day. It changes no ranking."""

    candidate: str
    hardware: str
    verdict: Verdict


@dataclass(frozen=True, slots=True)
class Ablation:
    """A kernel with one change taken back out. The verdict's `seed_timings` are the whole kernel's."""

    candidate: str
    change: str  # the ancestor that the change ended in
    obstacle: str | None = None  # why it cannot be taken out; then there is nothing to judge
    source: TextId | None = None
    hardware: str | None = None
    verdict: Verdict | None = None


@dataclass(frozen=True, slots=True)
class Disassembly:
    """The instructions in the machine code of a candidate's own kernels, counted by kind."""

    candidate: str
    hardware: str
    instructions: dict[str, int]


@dataclass(frozen=True, slots=True)
class HotLine:
    """A line of a GPU kernel's source at which its warps spend much of their time."""

    number: int  # in the source that was compiled, which for CUDA is a string in the file
    text: str  # empty if the file generates it
    stall: str  # Nsight Compute's name for the commonest reason to be there
    share: float  # of all warps' time
    share_before: float  # of the lines between the previous hot line and this one


@dataclass(frozen=True, slots=True)
class KernelCounters:
    """What the GPU's hardware counters say of one launch. Shares run from 0 to 1."""

    name: str
    time_us: float
    utilisation: dict[str, float]  # each unit's share of its peak rate
    dram_read_bytes: int
    active_share: float  # of the launch's time, for which the average SM had work
    blocks: int
    occupancy: float
    blocks_per_sm: int  # that fit at once
    limited_by: str  # the resource that lets no more fit
    stalls: dict[str, float]  # the largest shares of a warp's time, by Nsight Compute's name for each reason
    bank_conflicts: float  # the share of shared memory's wavefronts that they cause
    hot_lines: tuple[HotLine, ...] = ()  # in the source's order


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """The measurements that show what bounds a kernel, at its most expensive shape. They rank nothing."""

    candidate: str
    bench: str
    counters: tuple[KernelCounters, ...] = ()  # of its longest launches
    instructions: dict[str, int] = field(default_factory=dict)  # in its machine code, by kind
    loops: tuple[str, ...] = ()  # what the C++ compiler's vectoriser says of each
    missing: str | None = None  # why some of these could not be had


@dataclass(frozen=True, slots=True)
class Attempt:
    """The end of an attempt. Each plan gets at most one."""

    id: str
    outcome: Outcome
    reason: str | None = None
    candidate: str | None = None
    ideas: tuple[Idea, ...] = ()
    draft: TextId | None = None  # a kernel that was only built, for the next turn to work on


@dataclass(frozen=True, slots=True)
class Migration:
    """An elite that is sent from one island to another."""

    candidate: str
    origin: str
    destination: str


@dataclass(frozen=True, slots=True)
class Restart:
    """A stalled island starts again from one kernel, with other tags."""

    island: str
    candidate: str
    tags: tuple[str, ...]
    declared: tuple[str, ...]  # its tags in the settings; once the user changes those, they hold again


@dataclass(frozen=True, slots=True)
class TrialStats:
    """What came of some trials of ideas."""

    trials: int = 0
    wins: int = 0
    log_gain: float = 0.0  # over the wins, the sum of log(the parent's time / the new time)
    usd: float = 0.0


@dataclass(frozen=True, slots=True)
class Inheritance:
    """What an older campaign had learnt about each tag, and the mistakes that its replies made."""

    origin: str
    tags: dict[str, TrialStats] = field(default_factory=dict)
    lessons: dict[str, int] = field(default_factory=dict)  # how often each error came


@dataclass(frozen=True, slots=True)
class Start:
    """A run begins. If the last one has no Stop, its calls in flight may have been billed."""

    lost_usd: float = 0.0  # up to format 3; LostRequest holds these now
    lost_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Stop:
    """A run has ended, and every call of it is accounted for."""

    reason: str


@dataclass(frozen=True, slots=True)
class Elapsed:
    """The campaign's running time so far, over all of its runs."""

    seconds: float


Record = (
    Problem
    | Setup
    | Bench
    | Baseline
    | Inspection
    | Recheck
    | Ablation
    | Disassembly
    | Diagnosis
    | Plan
    | Prompt
    | Reply
    | SelfReport
    | LostRequest
    | Candidate
    | Evaluation
    | Attempt
    | Migration
    | Restart
    | Inheritance
    | Start
    | Stop
    | Elapsed
)

# What each record is stored as, and called in `Campaign.records()`. These names never change.
STORED_KINDS: dict[type[Record], str] = {
    Problem: "Problem",
    Setup: "Setup",
    Bench: "Bench",
    Baseline: "Baseline",
    Inspection: "Inspection",
    Recheck: "Recheck",
    Ablation: "Ablation",
    Disassembly: "Disassembly",
    Diagnosis: "Diagnosis",
    Plan: "Plan",
    Prompt: "Prompt",
    Reply: "Reply",
    SelfReport: "SelfReport",
    LostRequest: "LostRequest",
    Candidate: "Candidate",
    Evaluation: "Evaluation",
    Attempt: "Attempt",
    Migration: "Migration",
    Restart: "Restart",
    Inheritance: "Inheritance",
    Start: "Start",
    Stop: "Stop",
    Elapsed: "Elapsed",
}
