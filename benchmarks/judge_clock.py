"""The smallest lie that the judge's own clock catches, from a kernel that rewrites its worker's stopwatch."""

from softmax_kernels import CHAMPION, open_judge, side_by_side

LIE = """
import gc

for stopwatch in gc.get_objects():
    if type(stopwatch).__name__ == "GpuStopwatch":
        stopwatch.read = lambda read=stopwatch.read: read() | {{"time_us": read()["time_us"] * {share}}}
"""
SHARES = (1.0, 0.9, 0.8, 0.7, 0.65, 0.6, 0.5, 0.1)

with open_judge() as judge:
    verdicts = side_by_side(judge, judge.evaluate, [CHAMPION + LIE.format(share=share) for share in SHARES])

print(judge.bench.hardware)
for share, verdict in zip(SHARES, verdicts, strict=True):
    caught = verdict.unsettled_us
    print(f"claims {share:.0%}: {'caught' if caught else 'passes'}, reported as {verdict.time_us:.1f} µs")
