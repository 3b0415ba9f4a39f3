"""General ideas, for when `ideate` is off or has none waiting."""

from evolve.backends import BACKENDS
from evolve.core.records import Idea

_ANY = [
    Idea(
        "Read each input from memory only once: keep what a later pass needs in registers or near the core.",
        ("memory-access", "fusion"),
    ),
    Idea(
        "Merge passes over the data into one, with running statistics that are corrected as they go.",
        ("fusion", "algorithm"),
    ),
    Idea(
        "Fuse every launch and every temporary tensor into one kernel.",
        ("fusion",),
    ),
    Idea(
        "Hoist whatever does not change out of the inner loop, and replace index arithmetic with pointer "
        "increments.",
        ("loops",),
    ),
    Idea(
        "Replace divisions with one reciprocal and multiplications, and use the cheapest form of each "
        "special function that is accurate enough.",
        ("instructions", "precision"),
    ),
    Idea(
        "Give each unit of work several rows or tiles, so that shared data is loaded once and independent "
        "loads overlap.",
        ("block-sizes", "latency-hiding"),
    ),
    Idea(
        "Start loading the next tile before computing on the current one.",
        ("latency-hiding",),
    ),
    Idea(
        "Reorder the work so that neighbouring tiles reuse each other's data while it is still in cache.",
        ("memory-access",),
    ),
]
_FOR_FIXED_SHAPES = Idea(
    "Specialise for the timed sizes: make them compile-time constants and drop the masks and tail loops"
    " that they do not need, keeping a general path for other sizes.",
    ("loops",),
)
_FOR_RANGES = Idea(
    "Run whole tiles with no masks and mask only the last one, and choose the tile size from the sizes of"
    " each call, so that every size in the ranges is fast.",
    ("loops",),
)
_GPU = [
    Idea(
        "Make every global load and store contiguous across threads and 16 bytes wide, and tell the "
        "compiler about alignment.",
        ("memory-access",),
    ),
    Idea(
        "Mark data that is used once as streaming or evict-first, so that it does not push reused data out "
        "of L2.",
        ("memory-access",),
    ),
    Idea(
        "Launch a few persistent programs for each SM, and let each loop over tiles with its loads "
        "pipelined.",
        ("persistent", "latency-hiding"),
    ),
    Idea(
        "Split the long reduction across programs and combine the partial results, so that every SM has "
        "work.",
        ("split-k", "occupancy"),
    ),
    Idea(
        "Cut the registers and shared memory that a program needs, so that more are resident on each SM.",
        ("occupancy",),
    ),
    Idea(
        "Keep data in its narrow type until it is used, and widen only the accumulators.",
        ("precision", "occupancy"),
    ),
    Idea(
        "Put any matrix product on tensor cores, with large tiles and a pipeline several stages deep.",
        ("tensor-cores", "block-sizes"),
    ),
    Idea(
        "Use this architecture's asynchronous bulk copies, where it has them, to overlap loading with "
        "computing.",
        ("architecture", "latency-hiding"),
    ),
]
_CPU = [
    Idea(
        "Write the inner loop with the widest vector instructions that this CPU has.",
        ("instructions", "architecture"),
    ),
    Idea(
        "Replace calls to scalar maths functions with an inline polynomial that vectorises and is as "
        "accurate.",
        ("instructions", "precision"),
    ),
    Idea(
        "Use several independent accumulators, so that each addition need not wait for the last.",
        ("latency-hiding", "loops"),
    ),
    Idea(
        "Share the outer loop among all cores in equal, contiguous parts.",
        ("occupancy",),
    ),
    Idea(
        "Block the loops for the L1 and L2 caches, and pack strided operands into contiguous buffers.",
        ("block-sizes", "memory-access"),
    ),
]

TAGS = tuple(sorted({tag for idea in _ANY + _GPU + _CPU for tag in idea.tags}))
# An idea with one of these changes a kernel's design, so its first form says little about its worth.
STRUCTURAL_TAGS = frozenset({"algorithm", "architecture", "fusion", "persistent", "split-k", "tensor-cores"})


def ideas_for(backend: str, *, has_ranges: bool = False) -> list[Idea]:
    """Return the playbook's ideas that suit a kernel language."""
    sizes = _FOR_RANGES if has_ranges else _FOR_FIXED_SHAPES
    return [*_ANY[:3], sizes, *_ANY[3:], *(_CPU if BACKENDS[backend].device == "cpu" else _GPU)]
