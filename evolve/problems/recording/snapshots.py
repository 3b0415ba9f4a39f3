"""Copies a tensor's real values into a few compressed blobs."""

import hashlib
import zlib
from collections.abc import Mapping

import torch

from evolve.problems.recording.values import GARBAGE
from evolve.problems.samples import Blobs, StoredTensor, special_values
from evolve.tensors.spec import dtype_name

_WHOLE_BYTES = 256 << 10  # larger floats are kept in part
_EXCERPT_BYTES = 64 << 10
_WIDEST_ROW = 1 << 14
_EXTREME_ROWS = 2  # with the largest values, and as many with the smallest
_CHUNK = 1 << 24  # elements that are read at once, because the device may be nearly full


class TensorSnapshot:
    """The compressed values of one call's tensors. Blobs that are `known` are not compressed again."""

    def __init__(
        self, tensors: list[torch.Tensor], known: Mapping[str, torch.Tensor], *, whole: bool = False
    ) -> None:
        """Store the tensors. Large floats are kept in part, unless all must be `whole`."""
        self.blobs: Blobs = {}
        self._whole = whole
        self._known = known
        self.tensors = tuple(self._store(tensor.detach()) for tensor in tensors)

    def _store(self, tensor: torch.Tensor) -> StoredTensor:
        dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
        is_float = tensor.is_floating_point() or tensor.is_complex()
        if self._whole or tensor.nbytes <= _WHOLE_BYTES or not is_float:
            return StoredTensor(dtype, shape, self._blob(tensor))
        width = next(size for size in range(min(shape[-1], _WIDEST_ROW), 0, -1) if shape[-1] % size == 0)
        matrix = tensor.reshape(-1, width)
        has_specials = tensor.is_floating_point() and tensor.itemsize > 1
        kept, rows = _excerpt(matrix, has_peaks=has_specials)
        if not has_specials:
            return StoredTensor(dtype, shape, self._blob(matrix.view(torch.uint8)[kept]), self._blob(rows))
        values = matrix[kept].masked_fill_(_codes(matrix[kept]) > 0, 0)
        runs = _runs(matrix)
        return StoredTensor(dtype, shape, self._blob(values), self._blob(rows), self._blob(runs))

    def _blob(self, tensor: torch.Tensor) -> str:
        data = tensor.resolve_conj().cpu().flatten().clone(memory_format=torch.contiguous_format)
        raw = data.view(torch.uint8).numpy().tobytes() if data.numel() else b""
        key = hashlib.sha256(raw).hexdigest()[:24]
        if (blob := self._known.get(key)) is None:
            blob = torch.frombuffer(bytearray(zlib.compress(raw, 1)), dtype=torch.uint8)
        self.blobs[key] = blob
        return key


def _excerpt(matrix: torch.Tensor, *, has_peaks: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows to keep, and for every row the kept one that stands for it.

    Evenly spaced rows stand for the others cyclically. The extreme ones stand only for themselves.
    """
    every = usual = torch.arange(len(matrix), device=matrix.device)
    extreme = every[:0]
    if has_peaks:
        parts = matrix.split(max(1, _CHUNK // matrix.shape[1]))
        peaks = torch.cat([part.masked_fill(_codes(part) > 0, 0).abs().amax(1) for part in parts]).float()
        count = min(_EXTREME_ROWS, len(matrix))
        extreme = torch.cat([peaks.topk(count).indices, peaks.topk(count, largest=False).indices])
        if (is_usual := (peaks > 0) & (peaks < GARBAGE)).any():
            usual = every[is_usual]
    usual = usual[:: 1 + len(usual) * matrix[0].nbytes // _EXCERPT_BYTES]
    kept, rows = torch.cat([usual, extreme]), every % len(usual)
    rows[kept] = torch.arange(len(kept), device=matrix.device)
    return kept, rows.int()


def _runs(matrix: torch.Tensor) -> torch.Tensor:
    """Return the pattern of its special values, as a row of codes and a row of how often each repeats."""
    runs = (_codes(part).unique_consecutive(return_counts=True) for part in matrix.flatten().split(_CHUNK))
    return torch.cat([torch.stack([codes.long(), counts]).cpu() for codes, counts in runs], dim=1)


def _codes(values: torch.Tensor) -> torch.Tensor:
    codes = values.isnan().byte()
    for code, special in enumerate(special_values(values.dtype), 1):
        codes.masked_fill_(values == special, code)
    return codes
