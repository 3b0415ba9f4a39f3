"""The report and the dashboard, in headless Chromium."""

import os
import random
import re
import shutil
import subprocess
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from simulation import Simulation, World
from support.command import COMMAND, evolve, snapshot
from support.stored import HOSTILE, Stored

from evolve import Campaign
from evolve.core.records import KernelUse, Migration
from evolve.genealogy.web import report

ROOT = Path(__file__).parents[2]
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
MARKUP = '</script><img src=x onerror="window.hacked=1">'
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM and not os.environ.get("EVOLVE_REQUIRE_BROWSER"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        flags = [
            "--disable-gpu",
            "--disable-quic",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture
def page(browser):
    """It must end with no error in the console, and with nothing injected."""
    page, errors = browser.new_page(viewport={"width": 1440, "height": 1000}), []
    page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
    page.on("pageerror", errors.append)
    yield page
    assert not errors
    assert page.evaluate("() => [window.hacked, document.images.length]") == [None, 0]
    page.close()


@pytest.fixture
def hostile(tmp_path):
    campaign = Stored(tmp_path / "run")
    source = "BLOCK = 64\n" + "".join(f"line_{number} = {number}\n" for number in range(20))
    seed = campaign.grow(source, 100)
    campaign.failed = campaign.grow("broken(", None, seed, idea=HOSTILE, reason=HOSTILE)
    other = campaign.grow(f"{source}other = 1", 90, seed, island="b")
    source = source.replace("BLOCK = 64", f"BLOCK = 128  # {MARKUP}")
    kernels = (KernelUse(HOSTILE, 1, 1, True),)
    campaign.step = campaign.grow(
        source, 70, seed, idea=HOSTILE, tags=[MARKUP], reply=HOSTILE, kernels=kernels, notes=(HOSTILE,)
    )
    campaign.append(Migration(campaign.step, "a", "b"))
    campaign.winner = campaign.grow(
        f"{source}other = 1", 50, campaign.step, other, island="b", mutator="crossover"
    )
    return campaign


def open_offline(page, path, id=""):
    requests = []
    page.context.set_offline(True)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{path.resolve().as_uri()}#{id}")
    expect(page.locator("#hero .headline")).to_be_visible()
    assert all(url.startswith(("file:", "blob:", "data:")) for url in requests)


def press(page, name, within="body"):
    page.locator(within).get_by_role("button", name=name, exact=True).click()


def test_a_click_in_the_tree_leads_to_a_diff_and_hostile_text_stays_text(page, hostile, tmp_path):
    evolve("report", hostile.folder, "-o", tmp_path / "report.html")
    open_offline(page, tmp_path / "report.html")
    expect(page.locator("#hero .lead")).to_contain_text("2.00×")
    expect(page.locator("#story")).to_contain_text(MARKUP)
    expect(page.locator("#family .step")).to_have_count(3)
    page.locator(f"#family .step[data-id='{hostile.step}']").click()
    detail = page.locator("#detail")
    expect(detail.locator(".removed .text")).to_have_text("BLOCK = 64")
    expect(detail.locator(".added .text")).to_have_text(f"BLOCK = 128  # {MARKUP}")
    expect(detail.locator(".added [data-token=number]")).to_have_text("128")
    assert page.url.endswith(f"#{hostile.step}")
    for tab in ("verdict", "prompt", "reply", "source"):
        press(page, tab, "#detail")
        expect(detail.locator(".view")).to_contain_text(MARKUP)
    expect(detail).to_contain_text(r"\u001b[31m[bold]\u202e")
    press(page, "Close")
    for name in ("tags", "mutators", "models", "wins", "ideas", "dollars"):
        press(page, name)
    expect(page.locator("#ideas")).to_contain_text(MARKUP)
    expect(page.locator("#progress circle")).to_have_count(6)
    page.locator("#failures summary").click()
    page.locator("#failures a").click()
    expect(detail.locator(".reason")).to_contain_text(MARKUP)


def test_links_the_keyboard_zoom_and_the_theme_work(page, hostile):
    open_offline(page, hostile.report(), hostile.failed[:6])
    expect(page.locator("#detail .outcome")).to_have_text("rejected")
    page.keyboard.press("Escape")
    expect(page.locator("#detail")).to_be_hidden()
    tree = page.get_by_role("application")
    tree.focus()
    for key in ("ArrowUp", "ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#detail h2")).to_have_text(hostile.step)
    page.keyboard.press("Escape")
    expect(tree).to_be_focused()

    winner = page.locator(f".step[data-id='{hostile.winner}']")
    whole = winner.get_attribute("cx")
    press(page, "Zoom in")
    expect(winner).not_to_have_attribute("cx", whole)
    zoomed = winner.get_attribute("cx")
    tree.drag_to(tree, source_position={"x": 700, "y": 20}, target_position={"x": 500, "y": 20})
    expect(winner).not_to_have_attribute("cx", zoomed)
    press(page, "Show all")
    expect(winner).to_have_attribute("cx", whole)

    light = page.evaluate("() => getComputedStyle(document.body).backgroundColor")
    press(page, "Light or dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_the_story_shows_each_change_by_its_mutators_role(page, tmp_path):
    campaign = Stored(tmp_path / "run")
    knob = "A = {}  # tune: 0, 1, 2\n".format
    tuned = seed = campaign.grow(knob(0), 100)
    for value in (1, 2):
        tuned = campaign.grow(knob(value), 100 - 10 * value, tuned, mutator="tune")
    other = campaign.grow("B = 1", 90, seed, idea="The other idea.")
    campaign.grow("C = 1", 50, tuned, other, mutator="crossover")
    open_offline(page, campaign.report())
    expect(page.locator("#story")).to_contain_text("2 steps of tune")
    expect(page.locator("#story")).to_contain_text("With the 90.0 µs kernel of this idea: The other idea.")


def test_a_report_with_no_room_for_every_text_keeps_the_winners(page, tmp_path, monkeypatch):
    campaign = Stored(tmp_path / "run")
    seed, noise = campaign.grow("A = 0", 100), random.Random(0)
    losers = [campaign.grow(f"A = -{n}", None, seed, reply=noise.randbytes(500).hex()) for n in range(1, 60)]
    winner = campaign.grow("A = 1", 50, seed, reply="The winning reply.")
    monkeypatch.setattr(report, "_MAX_DATA_BYTES", 10_000)
    open_offline(page, campaign.report(), losers[0])
    expect(page.locator("#detail")).to_contain_text("evolve log DIR")
    page.goto(f"{page.url.partition('#')[0]}#{winner}")
    press(page, "reply")
    expect(page.locator("#detail .view")).to_have_text("The winning reply.")


@pytest.mark.parametrize("name", ["format-1", "format-2-shapes", "nothing", "failures"])
def test_older_and_empty_campaigns_have_a_report(page, tmp_path, name):
    stored = ROOT / "tests/campaigns" / name
    campaign = (
        Campaign(shutil.copytree(stored, tmp_path / "run")) if stored.exists() else Stored(tmp_path / "run")
    )
    if name == "failures":
        campaign.grow("broken(", None)
    open_offline(page, campaign.report())
    expect(page.locator("#hero")).to_contain_text("the seed's speed" if stored.exists() else "No correct")


def test_the_dashboard_follows_a_run_and_only_reads(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    simulation = Simulation(tmp_path, World())
    runner = ThreadPoolExecutor(1)  # Playwright holds this thread's event loop
    runner.submit(simulation.run, evals=2).result()
    folder, held, go_on = simulation.campaign.folder, threading.Event(), threading.Event()
    command = [*COMMAND, "dashboard", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())[0]
            page.goto(url)
            expect(page.locator("#hero")).to_contain_text("2 evaluations")
            simulation.before_call = lambda _: len(simulation.judged) >= 20 and (held.set(), go_on.wait(60))
            simulation.world.reply = lambda *asked, reply=simulation.world.reply: f"{MARKUP}\n{reply(*asked)}"
            run = runner.submit(simulation.run, evals=60)
            assert held.wait(60)
            expect(page.locator("#state")).to_have_text("running")
            expect(page.locator("#hero")).to_contain_text(
                f"{simulation.campaign.status().evaluations} evaluations"
            )
            go_on.set()
            run.result()
            expect(page.locator("#state")).to_contain_text("60 evaluations is spent")
            before = snapshot(folder)
            answered = [entry for entry in simulation.campaign.log() if entry.model and entry.candidate]
            page.goto(f"{url}#{answered[-1].id}")
            press(page, "reply")
            expect(page.locator("#detail .view")).to_contain_text(MARKUP)

            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for request, status in [
                (urllib.request.Request(url, method="POST"), "501"),
                (urllib.request.Request(f"{url}campaign.db"), "404"),
                (urllib.request.Request(url, headers={"Host": "rebound.invalid"}), "403"),
            ]:
                with pytest.raises(urllib.error.HTTPError, match=status):
                    opener.open(request)
            assert snapshot(folder) == before
            taken = evolve("dashboard", folder, "--port", url.split(":")[-1].strip("/"), status=2)
            assert "cannot listen" in taken.stderr
        finally:
            go_on.set()
            runner.shutdown()
            page.goto("about:blank")
            server.terminate()
    assert server.returncode == 0
