"""Takes three kernels of the installed liger-kernel package from recorded calls to a campaign's files.

    python benchmarks/own_kernels.py DIR [--small]

The files hold that package's code, so DIR belongs outside this repository. `--small` is for Triton's
interpreter, which has no bf16 arithmetic and is slow.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

import evolve

CALL_COUNTS = {8: 64, 4096: 1, 1237: 1}  # calls by their tokens: decode, prefill and an odd prefill
SMALL_CALL_COUNTS = {2: 64, 32: 1, 13: 1}


def rms_norm(x, weight, eps, offset, casting_mode, row_mode):
    """Compute the reference for Liger's RMSNorm."""
    wide = x.float()
    return (offset + weight) * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def swiglu(a, b):
    """Compute the reference for Liger's SwiGLU."""
    return torch.nn.functional.silu(a) * b


def rope(q, k, cos, sin):
    """Compute the reference for Liger's rotary embedding, in place."""
    for x in (q, k):
        first, second = x.chunk(2, dim=-1)
        x.copy_(x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None])
    return q, k


def calls(tokens, small):
    """Return each reference's arguments, as one layer of Llama 3 8B passes them."""
    dtype, head, heads, inner = (torch.float16, 16, 4, 112) if small else (torch.bfloat16, 128, 32, 14336)

    def draw(*shape):
        return torch.randn(shape).to(dtype)

    angles = torch.arange(tokens)[None, :, None] * 500_000 ** -(torch.arange(0, head, 2) / head)
    cos, sin = (table.repeat(1, 1, 2).to(dtype) for table in (angles.cos(), angles.sin()))
    q, k = (draw(1, tokens, count, head).transpose(1, 2) for count in (heads, heads // 4))
    return {
        rms_norm: (draw(1, tokens, heads * head), 1 + draw(heads * head) / 10, 1e-5, 0.0, "llama", None),
        swiglu: (draw(1, tokens, inner), draw(1, tokens, inner)),
        rope: (q, k, cos, sin),
    }


def main():
    """Record each kernel's calls, and run `evolve init` on them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    counts = SMALL_CALL_COUNTS if options.small else CALL_COUNTS
    made = {tokens: calls(tokens, options.small) for tokens in counts}
    # Each of these also returns what its backward pass needs.
    for reference, results in ((rms_norm, "0"), (swiglu, "2"), (rope, "0,1")):
        name, recorder = reference.__name__, evolve.record(reference)
        for tokens, count in counts.items():
            for _ in range(count):
                recorder(*made[tokens][reference])
        recorder.save(recording := options.folder / f"{name}.pt")
        arguments = {
            "--kernel": f"liger_kernel.ops.{name}:{name}_forward",
            "--reference": f"{__file__}:{name}",
            "--inputs": recording,
            "--returns": results,
        }
        flags = [str(part) for pair in arguments.items() for part in pair]
        subprocess.run([sys.executable, "-m", "evolve", "init", options.folder / name, *flags], check=True)


if __name__ == "__main__":
    main()
