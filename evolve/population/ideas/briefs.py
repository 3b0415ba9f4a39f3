"""The ideas that leave the choice to the model. Its reply then says what it did."""

from collections.abc import Sequence

from evolve.backends import BACKENDS
from evolve.core.records import Idea

REMOVE_BOTTLENECK = Idea("Remove the largest bottleneck.")
_FASTEST_DESIGN = "Write the fastest design that you can"
_DESIGN_TAGS = ("design",)


def new_design(number: int, backends: Sequence[str], tags: Sequence[str]) -> Idea:
    """Return the brief for a campaign's design of that number, counted from 0.

    The first ones are the model's first choice in each language. Later ones must differ from those.
    """
    if number < len(backends):
        return Idea(f"{_FASTEST_DESIGN}, in {BACKENDS[backends[number]].title}.", _DESIGN_TAGS)
    text = (
        f"{_FASTEST_DESIGN} that divides the work or moves the data differently from the other attempts. "
        "Where one is still being written, assume that it is your own first choice."
    )
    return Idea(text + (f" Look first at: {', '.join(tags)}." if tags else ""), _DESIGN_TAGS)


def another_change(tag: str) -> Idea:
    """Return the brief for a kernel whose largest bottleneck has been given to another attempt."""
    return Idea(
        f"Make the best change that no other attempt has made or is making. Look first at: {tag}.", (tag,)
    )


def carry_over(wins: Sequence[Idea]) -> Idea:
    """Return the brief to bring in ideas that won on other kernels."""
    if len(wins) == 1:
        return wins[0]
    listed = " ".join(f"({number}) {idea.text}" for number, idea in enumerate(wins, 1))
    tags = tuple(dict.fromkeys(tag for idea in wins for tag in idea.tags[:1]))
    return Idea(f"Bring in all of these, which made other kernels faster. {listed}", tags)


def follow_up(idea: Idea) -> Idea:
    """Return the brief for a structural idea that runs, but is not faster yet."""
    text = "The kernel holds a first form of this idea, which is not faster yet. Remove its bottleneck: "
    return Idea(text + idea.text, idea.tags)
