// The panel for one attempt: its idea, diff, verdict, prompt and reply.

const MAX_RELATIVES = 12;
let preferredTab = "diff";

async function drawDetail(data, row, panel) {
  let [attempt, problem] = [null, null];
  try {
    attempt = await loadAttempt(row);
  } catch (error) {
    problem = `It cannot be loaded: ${error.message}`;
  }
  if (panel.dataset.id !== row.id) return; // another was asked for meanwhile
  const relatives = (name, rows) => {
    const links = rows.slice(0, MAX_RELATIVES).map((other) => [link(other.candidate ?? other.id), " "]);
    return (
      rows.length > 0 &&
      h(
        "p.note",
        `${name} `,
        links,
        rows.length > MAX_RELATIVES && `and ${count(rows.length - MAX_RELATIVES)} more`,
      )
    );
  };
  const origin = [
    row.mutator,
    row.island && ` on ${row.island}`,
    attempt?.model && ` by ${attempt.model}`,
    attempt?.usd ? `, for ${dollars(attempt.usd)}` : null,
  ];
  const body = h("div.tabs");
  keepingFocus(panel, () => {
    fill(
      panel,
      h(
        "div.heading",
        h("h2", link(row.candidate ?? row.id)),
        h(`span.outcome.${row.outcome}`, row.outcome),
        h("button", { onclick: closeDetail }, "Close"),
      ),
      h("p", row.time_us && h("b.time", `${duration(row.time_us)} `), h("span.note", origin)),
      h("p.whole-idea", attempt ? attempt.idea : row.hint),
      h(
        "div.line",
        attempt?.tags.map((tag) => h("span.tag", tag)),
      ),
      row.time_us && row.time_us < data.status.best?.time_us * 0.9999 && !attempt?.reason
        ? h("p.note", "This time was not confirmed by paired timing with the elite, so it does not count.")
        : null,
      attempt?.reason && h("pre.reason", attempt.reason),
      relatives(row.parents.length > 1 ? "Parents" : "Parent", row.parents),
      relatives(
        "Children",
        d3.sort(row.children, (child) => child.time_us ?? Infinity),
      ),
      body,
    );
    if (attempt) drawTabs(attempt, body);
    else
      fill(
        body,
        problem ?? [
          "To keep this file small, the rest is left out. See it with ",
          h("code", `evolve log DIR ${row.id}`),
          " or in the dashboard.",
        ],
      );
  });
}

function drawTabs(attempt, body) {
  const views = {
    diff: attempt.source && attempt.parent_source && (() => diffView(attempt.parent_source, attempt.source)),
    source: attempt.source && (() => sourceView(attempt.source)),
    verdict: attempt.verdict && (() => verdictView(attempt.verdict)),
    prompt: attempt.prompt != null && (() => h("pre", attempt.prompt)),
    reply: attempt.reply != null && (() => h("pre", attempt.reply)),
  };
  const names = Object.keys(views).filter((name) => views[name]);
  const chosen = names.includes(preferredTab) ? preferredTab : names[0];
  const choose = (name) => {
    preferredTab = name;
    keepingFocus(body, () => drawTabs(attempt, body));
  };
  fill(body, choices(names, chosen, choose), chosen && h("div.view", views[chosen]()));
}

function verdictView(verdict) {
  const timingRow = (timing) => [
    timing.shape,
    duration(timing.time_us),
    `${duration(timing.low_us)} to ${duration(timing.high_us)}`,
    orDash(timing.roofline_share, percent),
  ];
  const kernelRow = (kernel) => [
    kernel.name,
    duration(kernel.time_us),
    kernel.launches,
    orDash(kernel.registers),
    orDash(kernel.spilled_bytes),
  ];
  const lines = [
    verdict.ok
      ? verdict.confirmed
        ? "Correct, and timed again in a new worker."
        : "Correct. It was not confirmed as faster than its island's elite, so it cannot win."
      : `Rejected at the stage ${verdict.stage}.`,
    verdict.ok &&
      verdict.tolerance_used != null &&
      `Its worst error is ${percent(verdict.tolerance_used)} of the limit.`,
    verdict.probes > 0 && `Right at ${counted(verdict.probes, "more shape")} within the problem's ranges.`,
    verdict.gaps && `It cannot win: ${verdict.gaps}.`,
    verdict.unsettled_us &&
      `Its time is unsettled: the worker's clock kept giving ${duration(verdict.unsettled_us)}.`,
    ...verdict.assumptions.map((assumption) => `It may rely on this: ${assumption}.`),
    ...verdict.notes,
  ];
  return [
    list("Verdict", lines),
    verdict.timings.length > 0 &&
      table(
        ["shape", "time", "95% interval", "of the roofline"],
        [...verdict.timings, ...verdict.unlisted_timings].map(timingRow),
      ),
    verdict.kernels.length > 0 &&
      table(["kernel", "time", "launches", "registers", "bytes spilled"], verdict.kernels.map(kernelRow)),
  ];
}

function closeDetail() {
  history.pushState(null, "", location.pathname);
  dispatchEvent(new HashChangeEvent("hashchange"));
}
