"""Puts kernels that people ship through the judge, in bf16. It needs liger-kernel and fla-core installed."""

import sys
from concurrent.futures import ThreadPoolExecutor

from evolve.config import FitnessSettings
from evolve.core.records import Problem
from evolve.fitness import Judge

FILE = """
import torch
import torch.nn.functional as F


class {name}(torch.nn.Module):
    def forward(self, {arguments}):
{body}
"""
INPUTS = """

def get_inputs():
    return [{inputs}]


def get_init_inputs():
    return []


def get_shapes(device):
    return [{{"dtype": torch.bfloat16}}]


def get_structured_inputs():
    return {declared}
"""
HEADS = "torch.randn(2, 512, 4, 64)"
DECLARED = {"fla chunk_simple_gla": {3: "the logarithm of a decay, finite and at most 0"}}
# Each has its arguments, its inputs, the reference, and the import and the call of the kernel.
PEERS = {
    "liger RMSNorm": (
        "x, weight",
        "torch.randn(2048, 4096), torch.ones(4096)",
        "wide = x.float()\n"
        "return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)",
        "from liger_kernel.ops.rms_norm import LigerRMSNormFunction\n"
        "return LigerRMSNormFunction.apply(x, weight, 1e-6)",
    ),
    "liger LayerNorm": (
        "x, weight, bias",
        "torch.randn(2048, 4096), torch.ones(4096), torch.zeros(4096)",
        "return F.layer_norm(x, weight.shape, weight, bias, 1e-5)",
        "from liger_kernel.ops.layer_norm import LigerLayerNormFunction\n"
        "return LigerLayerNormFunction.apply(x, weight, bias, 1e-5)",
    ),
    "liger GeGLU": (
        "a, b",
        "torch.randn(1024, 8192), torch.randn(1024, 8192)",
        'return F.gelu(a, approximate="tanh") * b',
        "from liger_kernel.ops.geglu import LigerGELUMulFunction\nreturn LigerGELUMulFunction.apply(a, b)",
    ),
    "liger cross-entropy": (
        "logits, labels",
        "torch.randn(512, 128256), torch.randint(128256, [512])",
        "return F.cross_entropy(logits, labels)",
        "from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction\n"
        "return LigerCrossEntropyFunction.apply(logits, labels, None)[0]",
    ),
    "fla parallel_attn": (
        "q, k, v",
        f"{HEADS}, {HEADS}, {HEADS}",
        "q, k, v = (x.transpose(1, 2) for x in (q, k, v))\n"
        "return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).contiguous()",
        "from fla.ops.attn import parallel_attn\nreturn parallel_attn(q, k, v)",
    ),
    "fla chunk_simple_gla": (
        "q, k, v, g",
        f"{HEADS}, {HEADS}, {HEADS}, F.logsigmoid(torch.randn(2, 512, 4))",
        "dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)\n"
        "q, k, v, g = (x.transpose(1, 2).to(wide) for x in (q, k, v, g))\n"
        "total = g.cumsum(-1)\n"
        "decay = (total[..., :, None] - total[..., None, :]).tril().exp().tril()\n"
        "return (((q @ k.mT) / 8 * decay) @ v).transpose(1, 2).contiguous().to(dtype)",
        "from fla.ops.simple_gla import chunk_simple_gla\nreturn chunk_simple_gla(q, k, v, g)[0]",
    ),
}


def source(name, arguments, body):
    return FILE.format(
        name=name, arguments=arguments, body="\n".join(" " * 8 + line for line in body.split("\n"))
    )


def show_the_fault_of_cross_entropy():
    """Show liger-kernel's loss with no judge, for a row whose first block of logits is masked."""
    import torch
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    logits = torch.randn(1, 128256, device="cuda", dtype=torch.bfloat16)
    logits[:, :65536] = -torch.inf
    labels = torch.tensor([100_000], device="cuda")
    expected = torch.nn.functional.cross_entropy(logits, labels)
    found = LigerCrossEntropyFunction.apply(logits, labels, None)[0]
    print(f"With the first 65,536 logits at -inf, PyTorch gives {expected:.2f} and liger-kernel {found:.2f}")


def judge(name):
    arguments, inputs, reference, kernel = PEERS[name]
    rest = INPUTS.format(inputs=inputs, declared=DECLARED.get(name, {}))
    problem = Problem(name, source("Model", arguments, reference) + rest)
    importing, call = kernel.split("\n")
    with Judge(problem, FitnessSettings(workers=1), "cuda") as judge:
        verdict = judge.evaluate(importing + source("ModelNew", arguments, call))
    passes = verdict.ok and f"passes at {verdict.tolerance_used:.0%} of the limit"
    print(f"{name}: {passes or f'FAILS at {verdict.stage}: {verdict.reason}'}", flush=True)


if __name__ == "__main__":
    with ThreadPoolExecutor(len(PEERS)) as threads:
        list(threads.map(judge, sys.argv[1:] or PEERS))
    show_the_fault_of_cross_entropy()
