"""Puts guard bands around the tensors that a candidate allocates, to catch writes out of bounds."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from evolve.tensors import trees
from evolve.tensors.spec import POISON

_BAND_BYTES = 64 << 10
_ALLOCATING = ("empty", "new_empty", "zeros", "new_zeros", "ones", "new_ones", "full", "new_full", "clone")


class GuardBands(TorchDispatchMode):
    """Puts each new tensor between two poisoned bands. One from `empty` is poisoned itself."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._guarded: list[tuple[str, torch.Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__
        if not name.startswith(_ALLOCATING) or op._schema.is_mutable or not _can_guard(result):
            return result
        size = result.untyped_storage().nbytes()
        blank, device = (
            torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="meta"),
            result.device,
        )
        values = None if "empty" in name else result
        del result  # outputs reach gigabytes
        padded = torch.full([size + 2 * _BAND_BYTES], POISON, dtype=torch.uint8, device=device)
        inner = padded.untyped_storage()[_BAND_BYTES : _BAND_BYTES + size]
        tensor = torch.empty(0, dtype=blank.dtype, device=device).set_(inner, 0, blank.shape, blank.stride())
        self._guarded.append((trees.describe(blank), padded))
        return tensor if values is None else tensor.copy_(values)

    def first_overwritten(self) -> str | None:
        """Describe the first band that was written to, if any."""
        for description, padded in self._guarded:
            for side, band in [
                ("before the start", padded[:_BAND_BYTES]),
                ("past the end", padded[-_BAND_BYTES:]),
            ]:
                if count := int((band.cpu().numpy() != POISON).sum()):
                    return f"wrote out of bounds: {count:,} bytes {side} of a {description} tensor"
        return None


def _can_guard(result: object) -> bool:
    if (
        type(result) is not torch.Tensor
        or result.layout != torch.strided
        or result.is_meta
        or not result.numel()
    ):
        return False
    # In a CUDA graph the poisoning would be replayed, and timed, with every call.
    return not (torch.cuda.is_current_stream_capturing() if result.is_cuda else torch.cuda.is_initialized())
