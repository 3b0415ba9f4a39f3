"""How much one kernel's time varies, how it compares with do_bench, and how often luck promotes a copy."""

import runpy
import statistics
import tempfile
from pathlib import Path

import torch
import triton
from softmax_kernels import CHAMPION, distinct, open_judge, renamed, side_by_side

from evolve.fitness import Incumbent

with open_judge() as judge:
    champion = Incumbent(CHAMPION, judge.evaluate(CHAMPION).time_us)
    stream = [source for other in distinct(20) for source in (CHAMPION, other)]
    verdicts = side_by_side(judge, lambda source: judge.evaluate(source, champion), stream)
    copies = [renamed(CHAMPION, number) for number in range(50)]
    rematches = side_by_side(judge, lambda source: judge.evaluate(source, champion), copies)

with tempfile.TemporaryDirectory() as folder:
    (path := Path(folder, "champion.py")).write_text(CHAMPION)
    model = runpy.run_path(path)["ModelNew"]()
    x = torch.randn(4096, 4096, dtype=torch.float16, device="cuda")
    bench_us = 1000 * triton.testing.do_bench(lambda: model(x), return_mode="median")

low, median, high = statistics.quantiles([verdict.time_us for verdict in verdicts[::2]])
print(judge.bench.hardware)
print(f"20 times, while others build: median {median:.2f} µs, IQR {(high - low) / median:.2%} of it")
print(f"do_bench: {bench_us:.2f} µs, a difference of {median / bench_us - 1:+.2%}")
print(f"of 50 copies, {sum(verdict.timings[0].calls > 20 for verdict in rematches)} were timed again")
print(f"and {sum(verdict.confirmed for verdict in rematches)} promoted")
refuted = sum(bool(verdict.unsettled_us) for verdict in verdicts + rematches)
print(f"the judge's clock refuted {refuted} honest times")
