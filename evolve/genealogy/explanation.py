"""The seed and a winner side by side, on measured facts, and the tags that those facts do not bear out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from evolve.core.records import KernelUse, Timing, Verdict
from evolve.core.roles import Role
from evolve.core.speedup import costliest_shape
from evolve.genealogy.lineage import beside_us
from evolve.store import Change, History, changes

# Tags are a model's own words. One that matches promises an instruction of one of these kinds.
_PROMISES = {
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
_ALL_ITS_OWN = 0.95  # below this share of its time, a library's kernels may keep the promise


@dataclass(frozen=True)
class KernelFacts:
    """Beside `timings`, they hold at `shape`, where the kernel spends the most time."""

    id: str
    time_us: float
    timings: tuple[Timing, ...]
    shape: str
    launches: int | None
    own_share: float | None
    registers: int | None  # the most of any of its own kernels, like the next two
    spilled_bytes: int | None
    shared_bytes: int | None
    instructions: dict[str, int] | None  # as compiled, not as executed; None until they have been read
    compiled_for: str | None


@dataclass(frozen=True)
class Claim:
    step: str
    tag: str
    borne_out: bool | None  # None: the facts cannot tell
    evidence: str


@dataclass(frozen=True)
class Explanation:
    hardware: str
    seeds: int
    seed: KernelFacts | None  # the fastest, which need not be the one that the winner came from
    winner: KernelFacts
    claims: list[Claim]
    note: str | None = None  # why instructions are missing


def explain(history: History, candidate: str, note: str | None = None) -> Explanation:
    winner, seed = _facts(history, candidate), history.seed()
    start = _facts(history, seed.id) if seed else None
    verdict = history.verdict(candidate)
    if (
        start
        and verdict
        and verdict.seed == start.id
        and (time_us := beside_us(history, start.id, candidate))
    ):  # that leaves out drift
        start = replace(start, time_us=time_us, timings=verdict.seed_timings)
    claims = [
        Claim(change.after, tag, *_check(tag, change, winner, history))
        for change in changes(history, candidate)
        if change.role is not Role.TUNE
        for tag in change.tags
    ]
    return Explanation(history.bench.hardware, len(history.seeds), start, winner, claims, note)


def _facts(history: History, candidate: str) -> KernelFacts:
    verdict, code = history.verdict(candidate), history.disassemblies.get(candidate)
    assert verdict and verdict.time_us
    own = [one for one in verdict.kernels if one.own]
    return KernelFacts(
        id=candidate,
        time_us=verdict.time_us,
        timings=verdict.timings,
        shape=verdict.timings[costliest_shape(verdict, history.bench)].shape,
        launches=_launches(verdict) if history.bench.device == "cuda" else None,
        own_share=verdict.own_share,
        registers=_most(own, "registers"),
        spilled_bytes=_most(own, "spilled_bytes"),
        shared_bytes=_most(own, "shared_bytes"),
        instructions=code.instructions if code else None,
        compiled_for=code.hardware if code else None,
    )


def _check(tag: str, change: Change, winner: KernelFacts, history: History) -> tuple[bool | None, str]:
    if tag == "fusion":
        return _check_fusion(_launches(history.verdict(change.before or "")), winner.launches)
    promised = next((kinds for words, kinds in _PROMISES.items() if re.search(rf"\b({words})\b", tag)), ())
    if not promised or _NEGATION.search(tag):
        return None, "no instruction stands for this tag"
    if winner.instructions is None:
        return None, "the machine code has not been read"
    counts = {kind: winner.instructions[kind] for kind in promised if kind in winner.instructions}
    if any(counts.values()):
        return True, ", ".join(f"{kind}: {count:,}" for kind, count in counts.items() if count)
    is_all_its_own = winner.own_share is None or winner.own_share >= _ALL_ITS_OWN
    if not (counts and winner.instructions.get("in all") and is_all_its_own):
        return None, "not all of the code that runs could be searched for it"
    return False, f"the machine code has no instruction for {' or '.join(counts)}"


def _check_fusion(before: int | None, now: int | None) -> tuple[bool | None, str]:
    if not (before and now):
        return None, "launches were not counted"
    if before == now == 1:
        return None, "there was one launch already"
    return now < before, f"launches went from {before} to {now}"


def _launches(verdict: Verdict | None) -> int | None:
    return sum(one.launches for one in verdict.kernels) or None if verdict else None


def _most(kernels: Iterable[KernelUse], resource: str) -> int | None:
    amounts = (getattr(one, resource) for one in kernels)
    return max((amount for amount in amounts if amount is not None), default=None)
