"""Times `lineage` at 100,000 candidates and the report at 10,000, on loop_cost.py's simulated campaigns.

    python genealogy_scale.py DIR

The campaigns take ten minutes to grow, and are kept in DIR for the next time.
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from loop_cost import simulation_in
from playwright.sync_api import sync_playwright

TRIES = 5


def grow_campaign(candidates):
    folder = Path(sys.argv[1], str(candidates))
    if not folder.exists():
        simulation_in(folder).run(evals=candidates)
    return folder / "campaign"


def median_time(work, tries=TRIES):
    times = []
    for _ in range(tries):
        began = time.monotonic()
        work()
        times.append(time.monotonic() - began)
    return f"{median(times):.2f} s (at most {max(times):.2f} s)"


def evolve(*arguments):
    subprocess.run([sys.executable, "-m", "evolve", *arguments], check=True, stdout=subprocess.DEVNULL)


def open_a_diff(browser, report):
    page = browser.new_page(offline=True, viewport={"width": 1440, "height": 1000})
    page.goto(report.resolve().as_uri())
    page.locator("#family .step").first.click(force=True)
    page.wait_for_selector("#detail .added")
    page.close()


large, medium = grow_campaign(100_000), grow_campaign(10_000)
print("lineage at 100,000:", median_time(lambda: evolve("lineage", large)))
print("writing the report at 10,000:", median_time(lambda: evolve("report", medium), tries=1))
report = medium / "report.html"
print(f"its size: {report.stat().st_size / 1e6:.1f} MB")
with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
    print("from a new tab to the winner's diff:", median_time(lambda: open_a_diff(browser, report)))
