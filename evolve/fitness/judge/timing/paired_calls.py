"""A kernel's calls with those that they were interleaved with, over one or more batches of workers."""

from dataclasses import dataclass

from evolve.fitness.judge.timing.statistics import Calls


@dataclass(frozen=True)
class PairedCalls:
    """Calls by shape. Those at one position, of all the kernels, had the same inputs."""

    ours: Calls
    theirs: dict[str, Calls]  # by the other kernel's source
    eager: Calls

    def pooled_with(self, earlier: "PairedCalls | None") -> "PairedCalls":
        """Return these calls with an earlier batch's, unless that was timed beside other kernels."""
        if earlier is None or earlier.theirs.keys() != self.theirs.keys():
            return self
        theirs = {source: _joined(earlier.theirs[source], calls) for source, calls in self.theirs.items()}
        return PairedCalls(_joined(earlier.ours, self.ours), theirs, _joined(earlier.eager, self.eager))


def _joined(first: Calls, second: Calls) -> Calls:
    return [[*before, *after] for before, after in zip(first, second, strict=True)]
