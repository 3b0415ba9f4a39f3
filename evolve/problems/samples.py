"""Reads and writes samples.pt, which holds real values from a user's recorded calls."""

import io
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch

from evolve.core.errors import UsageError

_FORMAT = "evolve samples 1"
Arguments = dict[str, bool | int | float | str]  # of `get_inputs`, as an entry of `get_shapes` gives them
Blobs = dict[str, torch.Tensor]  # compressed bytes by their hash, so that a repeated tensor is stored once


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's values: all of them, or of large floats some rows and the place of every special value."""

    dtype: str
    shape: tuple[int, ...]
    values: str  # the key of a blob, like the next two
    rows: str | None = None  # for each row, the stored row that stands for it
    runs: str | None = None  # the codes of `special_values`, then how often each repeats

    def restore(self, blobs: Blobs, device: torch.device) -> torch.Tensor:
        """Return the values as a contiguous tensor."""
        dtype = getattr(torch, self.dtype)
        values = _unpack(blobs[self.values], dtype).to(device)
        if self.rows:
            rows = _unpack(blobs[self.rows], torch.int32).to(device)
            values = values.view(-1, torch.Size(self.shape).numel() // len(rows))[rows]
        values = values.view(self.shape)
        if self.runs:
            codes, counts = _unpack(blobs[self.runs], torch.int64).to(device).view(2, -1)
            pattern = codes.byte().repeat_interleave(counts).view(self.shape)
            for code, special in enumerate(special_values(dtype), 1):
                values.masked_fill_(pattern == code, special)
        return values


@dataclass(frozen=True)
class SampledCall:
    """The real values of one call, and the shape that it was made at."""

    arguments: Arguments
    tensors: tuple[StoredTensor | None, ...]  # None for one that `get_inputs` draws


@dataclass(frozen=True)
class Samples:
    """The contents of samples.pt."""

    calls: Sequence[SampledCall]  # typical ones first, then extreme ones
    blobs: Blobs

    def at(self, arguments: Mapping[str, Any]) -> list[SampledCall]:
        """Return the calls that were made at a shape's arguments."""
        return [call for call in self.calls if call.arguments == arguments]


def special_values(dtype: torch.dtype) -> tuple[float, ...]:
    """Return the values that mark an element as masked or unused. Their codes count from 1."""
    return torch.nan, torch.inf, -torch.inf, torch.finfo(dtype).min


def blobs_of(tensors: Sequence[StoredTensor], blobs: Blobs) -> Blobs:
    """Return the blobs that some stored tensors refer to."""
    return {key: blobs[key] for tensor in tensors for key in (tensor.values, tensor.rows, tensor.runs) if key}


def encode_samples(samples: Samples) -> bytes:
    """Return the bytes of samples.pt, without unused blobs."""
    used = blobs_of([tensor for call in samples.calls for tensor in call.tensors if tensor], samples.blobs)
    torch.save(
        {"format": _FORMAT, "calls": msgspec.to_builtins(samples.calls), "blobs": used}, file := io.BytesIO()
    )
    return file.getvalue()


def decode_samples(data: bytes) -> Samples:
    """Read the bytes of samples.pt. Nothing in them is run."""
    try:
        content = torch.load(io.BytesIO(data), weights_only=True)
        if content["format"] == _FORMAT:
            return Samples(msgspec.convert(content["calls"], list[SampledCall]), content["blobs"])
    except Exception:  # noqa: BLE001 - what a damaged file raises depends on where it breaks off
        pass
    raise UsageError("its samples.pt is damaged, or was not written by this release's `evolve init`")


def _unpack(blob: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    data = bytearray(zlib.decompress(blob.numpy().tobytes()))
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
