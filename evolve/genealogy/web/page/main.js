// Draws the page, follows its links, and keeps a dashboard up to date.

const POLL_MS = 1000;
const PARTS = {
  hero: drawHero,
  story: drawStory,
  progress: drawProgress,
  roofline: drawRoofline,
  ideas: drawScores,
  facts: drawFacts,
  failures: drawFailures,
};
const tree = new Tree(byId("family"));
let current = null;
let opener = null;

function draw() {
  const { problem, hardware } = current.status;
  document.title = `${problem} · evolve`;
  fill(byId("title"), problem, h("span.note", ` on ${hardware}`));
  for (const [id, drawPart] of Object.entries(PARTS))
    keepingFocus(byId(id), () => drawPart(current, byId(id)));
  tree.update(current);
}

function showState(error) {
  const { running, status } = current ?? {};
  const idle = status?.stopped ? `stopped: ${status.stopped}` : isLive ? "not running" : "unfinished";
  const text = error ?? (running ? "running" : idle);
  if (byId("state").textContent !== text) fill(byId("state"), text);
  byId("state").className = running && !error ? "running" : "note";
}

/** Opens the attempt in the URL's hash: a candidate's or an attempt's id, or a unique prefix of one. */
function followLink() {
  const [wanted, panel] = [location.hash.slice(1), byId("detail")];
  const matches =
    !wanted || current.byId.has(wanted)
      ? [wanted]
      : [...current.byId.keys()].filter((id) => id.startsWith(wanted));
  const row = matches.length === 1 ? current.byId.get(matches[0]) : null;
  const state = wanted && (row ? `${row.id} ${row.outcome}` : wanted);
  if (state === (panel.dataset.state ?? "")) return;
  const isNew = panel.dataset.id !== row?.id;
  if (panel.hidden) opener = document.activeElement;
  Object.assign(panel.dataset, { state, id: row?.id ?? "" });
  if (panel.hidden !== !wanted) togglePanel(panel);
  tree.select(row);
  if (!wanted) return opener?.focus({ preventScroll: true });
  if (isNew) {
    panel.focus();
    panel.scrollTo(0, 0);
  }
  if (row) return drawDetail(current, row, panel);
  fill(
    panel,
    heading(
      `${matches.length ? "Several ids start" : "No id starts"} with ${wanted}`,
      h("button", { onclick: closeDetail }, "Close"),
    ),
  );
}

/** Shows or hides the panel, and scrolls so that what the user was looking at stays in place. */
function togglePanel(panel) {
  const anchor = opener?.closest("section") ?? byId("family");
  const { top } = anchor.getBoundingClientRect();
  panel.hidden = !panel.hidden;
  draw();
  scrollBy(0, anchor.getBoundingClientRect().top - top);
}

async function refresh() {
  let [latest, pause] = [null, POLL_MS];
  try {
    latest = await loadOverview(current?.version);
  } catch (error) {
    const isGone = isLive && error instanceof TypeError;
    pause = isGone ? 10 * POLL_MS : POLL_MS;
    return showState(
      isGone
        ? "the dashboard has stopped, so this may be out of date"
        : `cannot read the campaign: ${error.message}`,
    );
  } finally {
    if (isLive) setTimeout(refresh, pause);
  }
  if (latest) {
    current = latest;
    draw();
    followLink();
  }
  showState();
}

byId("theme").onclick = () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme
    ? style.colorScheme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
};
addEventListener("hashchange", () => current && followLink());
addEventListener("keydown", (event) => event.key === "Escape" && !byId("detail").hidden && closeDetail());
addEventListener("resize", () => current && draw());
refresh();
