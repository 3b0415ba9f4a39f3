"""Counts the arithmetic that a call cannot do without."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

_ATTENTIONS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def by_operator(call: Callable[[], object]) -> dict[str, int]:
    """Make a call, and return the FLOPs of each operator in it."""
    # PyTorch's own count leaves out the CPU's attention, and in some versions fails on grouped queries.
    formulas = {getattr(torch.ops.aten, f"_scaled_dot_product_{name}"): _attention for name in _ATTENTIONS}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter, _CausalMasks(counter) as masks:
        call()
    counts = _counts(counter)
    return {operator: flops - masks.saved.get(operator, 0) for operator, flops in counts.items()}


def _attention(query: Sequence[int], key: Sequence[int], value: Sequence[int], *_: Any, **__: Any) -> int:
    """Return the FLOPs of an attention, from its arguments' shapes."""
    return 2 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _counts(counter: FlopCounterMode) -> dict[str, int]:
    return {str(operator): flops for operator, flops in counter.get_flop_counts().get("Global", {}).items()}


class _CausalMasks(TorchFunctionMode):
    """Counts the FLOPs that causal masks save. PyTorch counts every score, and about half are masked."""

    def __init__(self, counter: FlopCounterMode) -> None:
        self.saved: dict[str, int] = {}
        self._counter = counter

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
        if function is not torch.nn.functional.scaled_dot_product_attention or not given.get("is_causal"):
            return function(*args, **kwargs)
        before = _counts(self._counter)
        result = function(*args, **kwargs)
        queries, keys = given["query"].shape[-2], given["key"].shape[-2]
        masked = sum(max(keys - 1 - query, 0) for query in range(queries))
        for operator, flops in _counts(self._counter).items():
            saved = (flops - before.get(operator, 0)) * masked // max(queries * keys, 1)
            self.saved[operator] = self.saved.get(operator, 0) + saved
        return result
