"""The built-in mutators, and the role that each plays in the search.

The log stores a mutator's name. Code that must tell mutators apart asks for the role, and never tests a name.
"""

from enum import Enum, auto
from typing import NamedTuple

SEED = "seed"  # the mutator of a seed's attempt
TRANSLATE = "translate"  # the mutator that has an LLM write a first kernel from the reference


class Role(Enum):
    """What an attempt is for. An island chooses its parents and its idea by this."""

    SEED = auto()  # adds a kernel that a user or an older campaign supplied
    TRANSLATE = auto()  # writes a first kernel, where there is no seed
    IDEATE = auto()  # proposes ideas, and writes no kernel
    EDIT = auto()  # implements an idea on one parent; a user's own mutators have this role
    REWRITE = auto()  # writes a new design; without EDIT, it implements any idea that way
    CROSSOVER = auto()  # combines two parents
    REPAIR = auto()  # fixes a failed attempt, whose idea it keeps
    REFINE = auto()  # continues a conversation, with a timing or the result of a tool
    TUNE = auto()  # changes only the values of knobs

    @property
    def implements_ideas(self) -> bool:
        """Whether it can be given a new idea to carry out."""
        return self in (Role.TRANSLATE, Role.EDIT, Role.REWRITE)


class BuiltInMutator(NamedTuple):
    """What the settings need to know of a mutator. Its class is listed in `evolve.mutators`."""

    role: Role
    weight: float  # its default share of the attempts
    needs_llm: bool = True
    options: tuple[str, ...] = ()  # the settings that it alone takes


# Each of these takes part in every campaign whose settings name no mutators.
BUILT_IN_MUTATORS = {
    "ideate": BuiltInMutator(Role.IDEATE, 1, options=("ideas", "branches")),
    "edit": BuiltInMutator(Role.EDIT, 5),
    "rewrite": BuiltInMutator(Role.REWRITE, 1),
    "crossover": BuiltInMutator(Role.CROSSOVER, 1),
    "repair": BuiltInMutator(Role.REPAIR, 3, options=("tries",)),
    "refine": BuiltInMutator(Role.REFINE, 6, options=("turns",)),
    "tune": BuiltInMutator(Role.TUNE, 45, needs_llm=False),
}
# The built-in mutators whose prompt a user can replace.
PROMPTED_MUTATORS = tuple(name for name, mutator in BUILT_IN_MUTATORS.items() if mutator.needs_llm)

_ROLES = {SEED: Role.SEED, TRANSLATE: Role.TRANSLATE} | {
    name: mutator.role for name, mutator in BUILT_IN_MUTATORS.items()
}


def role_of(mutator: str) -> Role:
    """Return the role of a built-in mutator or a user's, by its name."""
    return _ROLES.get(mutator, Role.EDIT)
