"""Says in words what bounds a kernel. A few sentences help a model more than a table of counters does."""

from collections.abc import Mapping

from evolve.core.records import Bench, Diagnosis, KernelCounters

_SATURATED = 0.7  # of a unit's peak rate
_MOSTLY_ACTIVE = 0.85
_MANY_CONFLICTS = 0.15
_BUSY_SHARED_MEMORY = 0.25  # below this share of its peak rate, its conflicts cost little
_NOTABLE_STALL = 0.12
_STALLS = {
    "long_scoreboard": "waiting for global or local memory, or for an mbarrier",
    "short_scoreboard": "waiting for shared memory, shuffles or special functions",
    "barrier": "waiting at barriers",
    "membar": "waiting at memory fences",
    "wait": "waiting for the results of arithmetic",
    "no_instruction": "waiting for the instruction cache",
    "sleeping": "asleep",
    "math_pipe_throttle": "queueing for a busy arithmetic unit",
    "mio_throttle": "queueing for shared memory or special functions",
    "lg_throttle": "queueing to issue global loads and stores",
    "not_selected": "ready, while other warps issue",
    "selected": "issuing instructions",
}
_SAMPLED_STALLS = _STALLS | {
    "warpgroup_arrive": "waiting for its warpgroup, or for wgmma",
    "branch_resolving": "waiting for a branch, as in a spin-wait",
    "no_instructions": _STALLS["no_instruction"],
    "imc_miss": "waiting for the constant cache",
    "drain": "waiting for its stores before it exits",
}
_NOTABLE_STRETCH = 0.01


def describe(diagnosis: Diagnosis, bench: Bench) -> list[str]:
    """Return a paragraph on each profiled launch, one on the machine code, and a line on each loop."""
    multiprocessors = int(bench.facts.get("SMs", 0))
    paragraphs = [_describe_launch(kernel, multiprocessors) for kernel in diagnosis.counters]
    paragraphs += [_describe_hot_lines(kernel) for kernel in diagnosis.counters if kernel.hot_lines]
    if diagnosis.instructions.get("in all"):
        paragraphs.append(f"Its machine code has {describe_instructions(diagnosis.instructions)}.")
    if diagnosis.loops:
        paragraphs.append(
            "The compiler's vectoriser reports on each loop. One in intrinsics needs no vectorising."
        )
    return [*paragraphs, *diagnosis.loops]


def describe_instructions(counts: Mapping[str, int]) -> str:
    """Return a count of instructions in the form `120 instructions (wide loads 4, barriers 1)`."""
    kinds = ", ".join(f"{kind} {count}" for kind, count in counts.items() if count and kind != "in all")
    return f"{counts['in all']} instructions{f' ({kinds})' if kinds else ''}"


def _describe_launch(kernel: KernelCounters, multiprocessors: int) -> str:
    sentences = [
        f"`{kernel.name}`, {kernel.time_us:.1f} µs when profiled alone, {_bound(kernel)}",
        f"It reads {kernel.dram_read_bytes / 1e6:.3g} MB from DRAM",
        _parallelism(kernel, multiprocessors),
    ]
    if kernel.active_share < _MOSTLY_ACTIVE:
        idle = f"{1 - kernel.active_share:.0%}"
        sentences.append(f"The average SM is idle for {idle} of the time: in start-up, a tail or uneven work")
    stalls = [
        f"{share:.0%} {_STALLS[reason]}" for reason, share in kernel.stalls.items() if share >= _NOTABLE_STALL
    ]
    if stalls:
        sentences.append(f"Of their time, its warps spend {'; '.join(stalls)}")
    is_busy = kernel.utilisation.get("L1 and shared memory", 0) >= _BUSY_SHARED_MEMORY
    if is_busy and kernel.bank_conflicts >= _MANY_CONFLICTS:
        sentences.append(f"Bank conflicts cause {kernel.bank_conflicts:.0%} of its shared memory's work")
    return ". ".join(sentences) + "."


def _describe_hot_lines(kernel: KernelCounters) -> str:
    """Return a list of a kernel's hot lines in the source's order, each with its share and main stall."""
    items = [
        f"Where the warps of `{kernel.name}` spend their time, in the source's order. Each warp counts "
        "alike, so compare a role's lines with each other. A stall counts for the line that needs a result."
    ]
    for line in kernel.hot_lines:
        if line.share_before >= _NOTABLE_STRETCH:
            items.append(f"{line.share_before:.1%} spread over the lines up to the next")
        text = f"`{line.text}`" if line.text else "generated code"
        stall = _SAMPLED_STALLS.get(line.stall, line.stall.replace("_", " "))
        items.append(f"{line.share:.1%} line {line.number}, {text}: mostly {stall}")
    if (rest := 1 - sum(line.share + line.share_before for line in kernel.hot_lines)) >= _NOTABLE_STRETCH:
        items.append(f"{rest:.1%} spread over the rest")
    return "\n  - ".join(items)


def _bound(kernel: KernelCounters) -> str:
    """Return which unit is saturated, if any is, with the load on each."""
    units = sorted(kernel.utilisation.items(), key=lambda unit: -unit[1])
    loads = ", ".join(f"{unit} {share:.0%}" for unit, share in units)
    if saturated := [unit for unit, share in units if share >= _SATURATED]:
        # All that comes from DRAM passes through L2, which is then busy too.
        return f"is bound by {'DRAM' if 'DRAM' in saturated else saturated[0]} (of peak rates: {loads})"
    return f"saturates no unit, so latency or a lack of parallel work bounds it (of peak rates: {loads})"


def _parallelism(kernel: KernelCounters, multiprocessors: int) -> str:
    waves = kernel.blocks / max(kernel.blocks_per_sm * multiprocessors, 1)
    return (
        f"Its {kernel.blocks} blocks make {waves:.2f} waves, at {kernel.blocks_per_sm} on each SM "
        f"as limited by {kernel.limited_by}, and its occupancy is {kernel.occupancy:.0%}"
    )
