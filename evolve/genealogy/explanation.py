"""Compares the seed's measurements with a winner's, and checks the ideas' tags against them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from evolve.core.records import KernelUse, Timing, Verdict
from evolve.core.roles import Role
from evolve.core.speedup import costliest_shape
from evolve.genealogy.lineage import paired_time_us
from evolve.store import Change, History, changes

# An LLM chooses the tags freely. A tag that matches a pattern implies an instruction of one of these kinds.
_KINDS_BY_TAG = {
    r"wgmma": ("warpgroup products",),
    r"tma": ("TMA copies",),
    r"tensor-?cores?|mma|wmma|amx": ("tensor cores",),
    r"vectori[sz]\w+|simd|avx\w*": ("wide loads", "wide stores", "vector arithmetic", "async copies"),
    r"(wide|vector)-loads?": ("wide loads", "async copies"),
    r"async": ("async copies",),
    r"shared-memory|smem": ("shared memory", "async copies"),
    r"shuffles?": ("shuffles",),
    r"atomics?": ("atomics",),
}
_NEGATION = re.compile(r"\b(no|non|not|without|avoid|drop|remove|fewer|less|free)\b")
_MIN_OWN_SHARE = 0.95  # below this, the instruction may be in a library's kernel, which is not disassembled


@dataclass(frozen=True)
class KernelFacts:
    """One kernel's measurements. All but the times are for `shape`, where it spends the most time."""

    id: str
    time_us: float
    timings: tuple[Timing, ...]
    shape: str
    launches: int | None
    own_share: float | None
    registers: int | None  # the maximum over its own kernels, as are the next two
    spilled_bytes: int | None
    shared_bytes: int | None
    instructions: dict[str, int] | None  # as compiled, not as executed; None until they have been read
    compiled_for: str | None


@dataclass(frozen=True)
class TagClaim:
    """Whether the final kernel does what a tag of one step claims."""

    step: str
    tag: str
    borne_out: bool | None  # None if the measurements cannot tell
    evidence: str


@dataclass(frozen=True)
class Explanation:
    """The seed beside a winner, as `evolve explain` shows them."""

    hardware: str
    seeds: int
    seed: KernelFacts | None  # the fastest, which need not be the one that the winner came from
    winner: KernelFacts
    claims: list[TagClaim]
    note: str | None = None  # why instructions are missing


def explain(history: History, candidate: str, note: str | None = None) -> Explanation:
    """Return a candidate's measurements beside the fastest seed's, and a check of each tag in its lineage."""
    winner, seed, verdict = _facts(history, candidate), history.seed(), history.verdict(candidate)
    seed_facts = _facts(history, seed.id) if seed else None
    time_us = paired_time_us(history, seed.id, candidate) if seed else None
    if seed_facts and time_us and verdict and verdict.seed == seed_facts.id:
        # Times from paired timing are free of drift.
        seed_facts = replace(seed_facts, time_us=time_us, timings=verdict.seed_timings)
    claims = [
        TagClaim(change.after, tag, *_check_tag(tag, change, winner, history))
        for change in changes(history, candidate)
        if change.role is not Role.TUNE
        for tag in change.tags
    ]
    return Explanation(history.bench.hardware, len(history.seeds), seed_facts, winner, claims, note)


def _facts(history: History, candidate: str) -> KernelFacts:
    verdict, disassembly = history.verdict(candidate), history.disassemblies.get(candidate)
    assert verdict and verdict.time_us
    own = [kernel for kernel in verdict.kernels if kernel.own]
    return KernelFacts(
        id=candidate,
        time_us=verdict.time_us,
        timings=verdict.timings,
        shape=verdict.timings[costliest_shape(verdict, history.bench)].shape,
        launches=_launches(verdict) if history.bench.device == "cuda" else None,
        own_share=verdict.own_share,
        registers=_max_of(own, "registers"),
        spilled_bytes=_max_of(own, "spilled_bytes"),
        shared_bytes=_max_of(own, "shared_bytes"),
        instructions=disassembly.instructions if disassembly else None,
        compiled_for=disassembly.hardware if disassembly else None,
    )


def _check_tag(tag: str, change: Change, winner: KernelFacts, history: History) -> tuple[bool | None, str]:
    """Return whether the winner does what a tag claims (None if unknown), and the evidence."""
    if tag == "fusion":
        return _check_fusion(_launches(history.verdict(change.before or "")), winner.launches)
    expected = next(
        (kinds for pattern, kinds in _KINDS_BY_TAG.items() if re.search(rf"\b({pattern})\b", tag)), ()
    )
    if not expected or _NEGATION.search(tag):
        return None, "no instruction corresponds to this tag"
    if winner.instructions is None:
        return None, "the machine code has not been read"
    counts = {kind: winner.instructions[kind] for kind in expected if kind in winner.instructions}
    if any(counts.values()):
        return True, ", ".join(f"{kind}: {count:,}" for kind, count in counts.items() if count)
    runs_own_code = winner.own_share is None or winner.own_share >= _MIN_OWN_SHARE
    if not (counts and winner.instructions.get("in all") and runs_own_code):
        return None, "not all of the code that runs could be searched for it"
    return False, f"the machine code has no instruction for {' or '.join(counts)}"


def _check_fusion(before: int | None, now: int | None) -> tuple[bool | None, str]:
    if not (before and now):
        return None, "launches were not counted"
    if before == now == 1:
        return None, "there was one launch already"
    return now < before, f"launches went from {before} to {now}"


def _launches(verdict: Verdict | None) -> int | None:
    return sum(kernel.launches for kernel in verdict.kernels) or None if verdict else None


def _max_of(kernels: Iterable[KernelUse], resource: str) -> int | None:
    amounts = (getattr(kernel, resource) for kernel in kernels)
    return max((amount for amount in amounts if amount is not None), default=None)
