"""A call that only reads memory. Its time by the kernels' own stopwatch is a floor that can be met."""

from collections.abc import Callable
from functools import cache, partial

import torch

from evolve import native
from evolve.native._cuda import Module

_BLOCK, _LOADS = 256, 4
_SOURCE = """
extern "C" __global__ void plain_read(const uint4* words, long long count, unsigned* never) {
    long long first = (long long)blockIdx.x * BLOCK * LOADS + threadIdx.x;
    uint4 loaded[LOADS] = {};
    #pragma unroll
    for (int i = 0; i < LOADS; i++)
        if (first + i * BLOCK < count) loaded[i] = __ldcs(words + first + i * BLOCK);
    unsigned mixed = 0;
    #pragma unroll
    for (int i = 0; i < LOADS; i++) mixed ^= loaded[i].x ^ loaded[i].y ^ loaded[i].z ^ loaded[i].w;
    if (mixed == 0x9e3779b9) *never = mixed;  // so that the loads are not optimised away
}
"""


def of(memory: torch.Tensor) -> Callable[[], object]:
    """Return a call that reads these bytes once. With none, it is an empty call."""
    count = len(memory) // 16
    if not memory.is_cuda:
        return memory[: 16 * count].view(torch.int64).sum
    blocks = max(1, -(-count // (_BLOCK * _LOADS)))
    never = torch.empty(1, dtype=torch.int32, device=memory.device)
    return partial(_module().plain_read[blocks, _BLOCK], memory, count, never)


@cache
def _module() -> Module:
    return native.cuda(_SOURCE, BLOCK=_BLOCK, LOADS=_LOADS)
