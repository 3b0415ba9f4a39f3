"""A made-up landscape of competing designs, which no campaign exhausts.

A design's first time says only a little of how far it can go, and what helps one may hurt another. The LLM
guesses each effect with noise, and learns the truth only from its prompts. It is no better in a conversation
than outside one, so a conversation can gain here only by where it spends the replies.
"""

import json
import math
import random
import re

from evolve.population import TAGS
from evolve.population.ideas.playbook import STRUCTURAL_TAGS
from simulation.world import World, kernels_in, last_message, set_value, tricks_of, value_of

SEED = """\
BLOCK = 1  # tune: 1, 2, 3, 4, 5
WARPS = 1  # tune: 1, 2, 3, 4
DESIGN = 0
TRICKS = []
FLAW = 0
BUG = 0
class ModelNew: ...
"""
_DESIGNS, _TRICKS_PER_TAG = 12, 24
_CONSIDERED = 4  # designs or tricks that the LLM weighs against each other for one reply
_BUG_RATE, _DESIGN_BUG_RATE = 0.2, 0.3
# A new design, or a structural trick, often comes with a flaw that costs time until a later reply sees it.
_FLAW_RATE, _FLAW_SLOWDOWN, _FLAW_SEEN = 0.5, 1.3, 0.6


class DesignWorld(World):
    """Design 0 is the plain seed's. Without `reads_digest`, the LLM skips that part of its prompts."""

    seed_kernel = SEED

    def __init__(self, seed=0, *, reads_digest=True):
        super().__init__(seed)
        self._reads_digest = reads_digest
        rng = random.Random(f"landscape {seed}")
        self._first_us = [400] + [160 * rng.lognormvariate(0, 0.2) for _ in range(_DESIGNS)]
        self._guessed_us = [time_us * rng.lognormvariate(0, 0.2) for time_us in self._first_us]
        self._knobs = [(rng.randint(1, 5), rng.randint(1, 4)) for _ in self._first_us]
        useful = rng.sample(TAGS, 4)
        common = {
            f"{tag}/{number}": rng.gauss(0.005 if tag in useful else -0.025, 0.025)
            * (1 + (tag in STRUCTURAL_TAGS))
            for tag in TAGS
            for number in range(_TRICKS_PER_TAG)
        }
        self._gains = [
            {trick: gain + rng.gauss(0, 0.025) for trick, gain in common.items()} for _ in self._knobs
        ]
        self._guessed = {trick: gain + rng.gauss(0, 0.05) for trick, gain in common.items()}
        # The logarithm of the most that tricks can gain in each design. They gain less as they approach it.
        self._headroom = [rng.uniform(0.4, 1.2) for _ in self._knobs]

    def true_us(self, source):
        if value_of("BUG", source):
            return None
        design = value_of("DESIGN", source)
        gains = [self._gains[design][trick] for trick in tricks_of(source)]
        room = self._headroom[design]
        gained = room * (1 - math.exp(-sum(gain for gain in gains if gain > 0) / room))
        lost = -sum(gain for gain in gains if gain < 0)
        block, warps = self._knobs[design]
        steps = abs(value_of("BLOCK", source) - block) + abs(value_of("WARPS", source) - warps)
        flaw = _FLAW_SLOWDOWN if value_of("FLAW", source) else 1
        return self._first_us[design] * math.exp(lost - gained) * flaw * (1 + 0.04 * steps)

    def reply(self, prompt, model):
        message = last_message(prompt)
        known = (
            prompt if self._reads_digest else re.sub(r"# The search so far\n.*?\n# ", "", prompt, flags=re.S)
        )
        source, mate = kernels_in(prompt, SEED)
        brief = "".join(re.findall(r"^> (.*)", message, re.MULTILINE)[:1])
        if "JSON list" in message:
            return self._propose(source, known, int(re.search(r"propose (\d+) different", message)[1]))
        if "# What went wrong" in message:
            idea, bug_rate = "Mend it.", _BUG_RATE
        elif "fastest design" in brief:
            (source, idea), bug_rate = self._new_design(known), _DESIGN_BUG_RATE
        else:
            source, idea = self._combine(source, mate) if mate else self._change(source, brief, known)
            bug_rate = _BUG_RATE
        source = set_value("BUG", self.rng.randrange(1, 10**9) if self.rng.random() < bug_rate else 0, source)
        report = {"idea": idea, "tags": re.findall(r"<([a-z-]+)/", idea)}
        return f"```python\n{source}```\n{json.dumps(report)}"

    def _new_design(self, known):
        unseen = [design for design in range(1, _DESIGNS + 1) if f"<design {design}>" not in known]
        design = min(self.rng.sample(unseen, min(_CONSIDERED, len(unseen))), key=self._guessed_us.__getitem__)
        source = set_value("FLAW", int(self.rng.random() < _FLAW_RATE), set_value("DESIGN", design, SEED))
        for knob, best, most in zip(("BLOCK", "WARPS"), self._knobs[design], (5, 4), strict=True):
            source = set_value(knob, min(max(best + self.rng.randint(-1, 1), 1), most), source)
        return source, f"Use <design {design}>."

    def _combine(self, source, mate):
        taken = {trick for trick in tricks_of(mate) if self.rng.random() < 0.75} - set(tricks_of(source))
        source = set_value("TRICKS", sorted(taken | set(tricks_of(source))), source)
        return source, f"Bring in {' '.join(f'<{trick}>' for trick in sorted(taken)[:4])}."

    def _change(self, source, brief, known):
        if value_of("FLAW", source) and self.rng.random() < _FLAW_SEEN:
            return set_value("FLAW", 0, source), "Remove the flaw."
        named = [trick for trick in re.findall(r"<([a-z-]+/\d+)>", brief) if "first form" not in brief]
        new = [trick for trick in dict.fromkeys(named) if trick not in tricks_of(source)] or [
            self._think_of(source, known, [tag for tag in TAGS if tag in brief] or self.tags_of(brief))
        ]
        if (
            any(trick.partition("/")[0] in STRUCTURAL_TAGS for trick in new)
            and self.rng.random() < _FLAW_RATE
        ):
            source = set_value("FLAW", 1, source)
        source = set_value("TRICKS", sorted([*tricks_of(source), *new]), source)
        return source, f"Apply {' '.join(f'<{trick}>' for trick in new)}."

    def _propose(self, source, known, count):
        hints = ", ".join(re.findall(r"(?:leans towards|worth a try now): (.*?)\.", known)).split(", ")
        ideas = []
        for _ in range(count):
            trick = self._think_of(source, known + json.dumps(ideas), hints)
            ideas.append({"idea": f"Apply <{trick}>.", "tags": [trick.partition("/")[0]]})
        return json.dumps(ideas)

    def _think_of(self, source, known, tags):
        """Return the best guess among a few tricks that the prompt does not name. Half have these tags."""
        seen = {*re.findall(r"<([a-z-]+/\d+)>", known), *tricks_of(source)}
        fresh = [trick for trick in self._guessed if trick not in seen]
        hinted = [trick for trick in fresh if trick.partition("/")[0] in tags] or fresh
        considered = [self.rng.choice(pool) for pool in (hinted, fresh) for _ in range(_CONSIDERED // 2)]
        return max(considered, key=self._guessed.__getitem__)
