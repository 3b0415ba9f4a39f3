"""A made-up landscape. A kernel is a list of tricks and two knobs, and its time follows from those."""

import json
import math
import random
import re

from evolve.population import TAGS, ideas_for

USEFUL = ("memory-access", "occupancy", "loops")
# Its first trick slows a kernel down. The second needs the first, and more than makes up for it.
VALLEY = "persistent"
SEED = """\
BLOCK = 1  # tune: 1, 2, 3, 4, 5
WARPS = 1  # tune: 1, 2, 3, 4
TRICKS = []
BUG = 0
class ModelNew: ...
"""
_TRICKS_PER_TAG = 6
_BUG_RATE, _NOISE = 0.25, 0.01
_PLAYBOOK = {idea.text: idea.tags for idea in ideas_for("triton")}


class World:
    """A simulated LLM and device. `seed` fixes the landscape, the LLM's mistakes and the judge's noise."""

    seed_kernel = SEED

    def __init__(self, seed=0, *, valley=False, prose=0.05):
        self.rng = random.Random(seed)
        self.skill = {}  # by model: the chance that it writes an edit with no bug
        self._prose = prose
        self._effects = {
            f"{tag}/{number}": self.rng.uniform(*((0.88, 0.97) if tag in USEFUL else (1.0, 1.1)))
            for tag in TAGS
            for number in range(_TRICKS_PER_TAG)
            if not (valley and tag == VALLEY)
        }
        if valley:
            self._effects |= {f"{VALLEY}/0": 1.4, f"{VALLEY}/1": 0.35}
        self._valley = valley

    def true_us(self, source):
        """Return a kernel's time without noise, or None if it has a bug."""
        if value_of("BUG", source):
            return None
        time_us = 100 * (
            1 + 0.03 * abs(value_of("BLOCK", source) - 3) + 0.03 * abs(value_of("WARPS", source) - 2)
        )
        for trick in tricks_of(source):
            time_us *= self._effects[trick]
        return time_us

    def best_speedup(self):
        """Return the speed-up over the seed of the fastest kernel in a world with no valley."""
        helpful = [trick for trick, effect in self._effects.items() if effect < 1]
        return self.true_us(SEED) / (100 * math.prod(self._effects[trick] for trick in helpful))

    def measured(self, time_us):
        """Return a time with the judge's noise."""
        return time_us * self.rng.lognormvariate(0, _NOISE)

    def reply(self, prompt, model):
        """Return the LLM's reply. It goes by the prompt alone, and does not know which tricks are faster."""
        message = last_message(prompt)
        if "JSON list" in message:
            return self._ideas(message)
        if self.rng.random() < self._prose:
            return "I would look at the memory accesses."
        parent, mate = kernels_in(prompt, SEED)
        tricks, report = set(tricks_of(parent)), ""
        if mate:
            tricks |= {trick for trick in tricks_of(mate) if self.rng.random() < 0.75}
        elif not value_of("BUG", parent):
            tricks |= (new := self._trick_for(message, tricks))
            tags = sorted(trick.partition("/")[0] for trick in new)[:1]
            report = (
                json.dumps({"idea": f"Apply {' '.join(sorted(new))}, <{tags[0]}>.", "tags": tags})
                if new
                else ""
            )
        has_bug = self.rng.random() > self.skill.get(model, 1 - _BUG_RATE)
        source = set_value("TRICKS", sorted(tricks), parent)
        source = set_value("BUG", self.rng.randrange(1, 10**9) if has_bug else 0, source)
        return f"```python\n{source}```\n{report}"

    def tags_of(self, idea):
        """Return the tags of a playbook's idea, or else all."""
        return next((tags for text, tags in _PLAYBOOK.items() if text in idea), TAGS)

    def _ideas(self, prompt):
        """Return ideas as JSON. Two thirds follow the tags that the prompt suggests."""
        hints = ", ".join(re.findall(r"(?:leans towards|worth a try now): (.*?)\.", prompt))
        count = int(re.search(r"propose (\d+) different", prompt)[1])
        tags = [
            self.rng.choice(hints.split(", ") if hints and self.rng.random() < 2 / 3 else TAGS)
            for _ in range(count)
        ]
        return json.dumps(
            [{"idea": f"Try <{tag}>, way {self.rng.randrange(10**6)}.", "tags": [tag]} for tag in tags]
        )

    def _trick_for(self, prompt, applied):
        idea = (re.findall(r"^> (.*)", prompt, re.MULTILINE) or [""])[0]
        copied = set()
        for win, diff in re.findall(r"times faster: (.*?)\n\n````diff\n(.*?)````", prompt, re.DOTALL):
            before, after = (
                {*re.findall(r'"(.*?)"', "".join(re.findall(rf"^\{sign}TRICKS.*", diff, re.MULTILINE)))}
                for sign in "-+"
            )
            copied |= after - before if win in idea else set()
        if copied - applied:
            return copied
        named = re.findall(r"<(.*?)>", idea) or re.findall(r"Look first at: ([a-z-]+)", idea)
        tags = named or self.tags_of(idea)
        tag = self.rng.choice(tags)
        left = [trick for trick in self._effects if trick.startswith(f"{tag}/") and trick not in applied]
        return set(left[:1] if self._valley and tag == VALLEY else self.rng.sample(left, min(1, len(left))))


def tricks_of(source):
    """Return the tricks that a kernel uses."""
    return value_of("TRICKS", source)


def last_message(prompt):
    """Return the end of a conversation that came as one prompt."""
    return prompt.rpartition("===== The next message =====")[2]


def kernels_in(prompt, default):
    """Return the current kernel of a conversation, and the other one of a crossover or else None."""
    kernels = re.findall(r"```python\n(BLOCK.*?)```", prompt, re.DOTALL) or [default]
    return kernels[-2:] if "# Another kernel" in last_message(prompt) else (kernels[-1], None)


def set_value(name, value, source):
    """Return a kernel with another value for one of its constants."""
    return re.sub(rf"^{name} = [^#\n]*?( *(#.*)?)$", rf"{name} = {json.dumps(value)}\1", source, flags=re.M)


def value_of(name, source):
    """Return the value of one of a kernel's constants."""
    return json.loads(re.search(rf"^{name} = ([^#\n]*)", source, re.MULTILINE)[1])
