"""The stages of correctness, cheapest first. The first failure ends a candidate's run, and is named.

To add a stage, name it in `core.records.Stage`, and add a `with stage(...)` block to `check_candidate`, or to
`check_would_be_elite` if it is too slow for every kernel. Each call of the runner checks the outputs,
and any other fault is a `CandidateFailure` to raise. New input values need no stage: see `inputs/catalog.py`.

Each case is made just for its call and then let go, because one may take gigabytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from evolve.core.records import Stage
from evolve.fitness.judge.answers.recipes import CaseRecipe
from evolve.fitness.judge.answers.reference import Reference
from evolve.fitness.judge.failures import stage
from evolve.fitness.judge.ranges import RangeChecker
from evolve.fitness.judge.remote.runner import CandidateRunner


@dataclass(frozen=True)
class Stages:
    """The checks of one problem. Each method returns the number of unlisted sizes that it tried."""

    references: Sequence[Reference]  # one for each listed shape
    ranges: RangeChecker
    recorded_calls: Sequence[tuple[Reference, CaseRecipe]]

    def check_candidate(self, runner: CandidateRunner) -> int:
        """Run the stages that every kernel must pass before it is timed."""
        timed = [reference for reference in self.references if reference.shape.weight]
        for reference in self.references:
            with stage(Stage.SHAPES if reference.shape.index else Stage.SMOKE):
                runner.call(reference, reference.case(reference.smoke))
                runner.call_guarded(reference, reference.case(reference.smoke))
        with stage(Stage.STABILITY):
            for reference in self.references:
                for recipe in reference.stability:
                    runner.call(reference, reference.case(recipe))
        with stage(Stage.DETERMINISM):
            reference = timed[-1]
            repeated, other = reference.stability[0], reference.stability[-1]
            runner.call(reference, reference.case(repeated), keep=True)
            runner.call(reference, reference.case(other))
            runner.call(reference, reference.case(repeated))
        with stage(Stage.EDGES):
            for reference in reversed(timed):
                for recipe in reference.edges:
                    runner.call(reference, reference.case(recipe))
        with stage(Stage.DETERMINISM):  # only now, because a kernel may rotate among several buffers
            runner.check_kept(timed[-1], timed[-1].case(repeated))
        with stage(Stage.SHAPES):
            sizes_tried = self.ranges.sample(runner)
        with stage(Stage.RECORDED):
            for reference, recipe in self.recorded_calls:
                runner.reset_build_limit()
                runner.call(reference, reference.case(recipe))
        return sizes_tried

    def check_would_be_elite(self, runner: CandidateRunner, source: str) -> int:
        """Run the slow stages, for a kernel that is about to win."""
        with stage(Stage.VALUES):
            for reference in self.ranges.hard_references():
                runner.reset_build_limit()
                for case in reference.hard_cases():
                    runner.call_allowing_for_chance(reference, case)
                    del case
        with stage(Stage.SHAPES):
            return self.ranges.sweep(runner, source)
