"""Puts each winner of the showcase through the current rules, and stores the verdict in its campaign."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evolve.experiments import studies

SHOWCASE = Path(__file__).parents[1] / "showcase"


def recheck(folder):
    found = studies.recheck(folder, None)
    verdict = found.verdict
    passes = verdict.ok and f"{verdict.time_us:.1f} µs, {verdict.speedup:.2f}× eager"
    print(
        f"{folder.relative_to(SHOWCASE)} on {found.hardware}: {passes or f'FAILS: {verdict.reason}'}",
        flush=True,
    )


with ThreadPoolExecutor(6) as threads:
    list(threads.map(recheck, sorted(file.parent for file in SHOWCASE.rglob("campaign.db"))))
