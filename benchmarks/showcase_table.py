"""Turn the lines that showcase_speed.py prints, given on standard input, into the table of the docs."""

import json
import sys
from pathlib import Path
from statistics import geometric_mean

from evolve.store import History, Store

SHOWCASE = Path(__file__).parents[1] / "showcase"
# On an H100: the larger of bytes over 3.02 TB/s and FLOPs over 721 TFLOP/s in fp16 or 364 in TF32.
# These are the measured rates of a copy and of PyTorch's matmul.
ROOFLINE_US = {
    "conv2d": 59,
    "softmax_fp32": 712,
    "layernorm_fp32": 189,
    "matmul": 191,
    "softmax": 22,
    "layernorm": 11,
    "rmsnorm": 22,
    "flash_attention": 12,
    "fused_mlp": 192,
    "rotary_embedding": 11,
    "reduce": 45,
}
FP32_PROBLEMS = ("conv2d", "softmax_fp32", "layernorm_fp32")


def gain(row):
    """Return the winner's speed-up over the fastest of eager PyTorch and torch.compile."""
    return min(row["us"][label] for label in ("eager", "compiled", "autotuned")) / row["us"]["winner"]


def microseconds(time_us):
    """Format a time, with a decimal only below 100 µs."""
    return f"{time_us:.1f}" if time_us < 100 else f"{time_us:.0f}"


def cells(row):
    """Return one problem's cells, by the titles of their columns."""
    name, times = row["problem"], row["us"]
    with Store.open(SHOWCASE / name) as store:
        history = History.of(store)
        texts = [*history.replies.values(), *(history.prompts[attempt] for attempt in history.replies)]
        characters = sum(len(store.text(record.text)) for record in texts)
    return {
        "Problem": f"[`{name}`](../showcase/{name}/best.py)",
        "In": {"cuda": "CUDA", "triton": "Triton"}[history.best().backend],
        "Eager": microseconds(times["eager"]),
        "Compiled": microseconds(times["compiled"]),
        "Max-autotune": microseconds(times["autotuned"]),
        "Seed": microseconds(min(times["seed_triton"], times["seed_cuda"])),
        "Winner": microseconds(times["winner"]),
        "Gain": f"**{gain(row):.2f}×**",
        "Judge, over eager": f"{history.current_verdict(history.best().id).speedup:.2f}×",
        "Roofline / winner": f"{ROOFLINE_US[name] / times['winner']:.0%}",
        "Error (eager's)": f"{row['error']['winner']:.1e} ({row['error']['eager']:.1e})",
        "Evaluations": history.evaluations,
        "Replies": len(history.replies),
        "Tokens": f"{characters / 3 / 1000:.0f}k",
    }


if __name__ == "__main__":
    rows = sorted(map(json.loads, sys.stdin), key=lambda row: list(ROOFLINE_US).index(row["problem"]))
    table = list(map(cells, rows))
    for line in (table[0], ["---"] * 2 + ["--:"] * (len(table[0]) - 2), *map(dict.values, table)):
        print("|", " | ".join(map(str, line)), "|")
    mean = geometric_mean(map(gain, rows))
    print(f"\n{rows[0]['hardware']}; the geometric mean of the gains is {mean:.2f}×")
    if others := [gain(row) for row in rows if row["problem"] not in FP32_PROBLEMS]:
        print(f"Without the fp32 problems it is {geometric_mean(others):.2f}×")
