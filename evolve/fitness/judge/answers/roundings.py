"""Sets the limits of a reference that quantises its own data.

One value that rounds the other way moves its outputs by a whole step, so the limits must allow for those that
lie at a tie. Limits that wide would pass a result that is a few percent too large throughout, or that
truncates, so they come with a limit on bias.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from evolve.fitness.judge.inputs.usage import operator_name
from evolve.tensors.spec import is_float8
from evolve.tensors.tolerance import Answer, widened

_NEAR_A_TIE = 2**-20  # relative; a few roundings in float32


class OtherWayAtTies(TorchDispatchMode):
    """Makes `round`, and each cast to 8-bit floats, go the other way where a value is all but at a tie."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(op)
        is_cast = name == "_to_copy" and is_float8((kwargs or {}).get("dtype") or torch.float32)
        if not ((name == "round" or is_cast) and args[0].is_floating_point()):
            return op(*args, **kwargs or {})
        wide = widened(args[0]).double()
        up, down = (op(wide * (1 + by), *args[1:], **kwargs or {}) for by in (_NEAR_A_TIE, -_NEAR_A_TIE))
        result = op(*args, **kwargs or {})
        return result.copy_(widened(up).where(widened(up) != widened(result), widened(down)))


def further_from(truth: Answer, first: Answer, second: Answer) -> Answer:
    """Return, for each float element, whichever of two answers is further from the truth."""
    found = dict(first)
    for path, other in second.items():
        if other.is_floating_point() and other.shape == truth[path].shape:
            right, other = widened(truth[path]), widened(other)
            known = widened(first[path]) if path in first and first[path].shape == other.shape else right
            found[path] = other.where((other - right).abs() > (known - right).abs(), known)
    return found
