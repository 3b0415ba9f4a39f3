// The tables: which ideas worked, the seed beside the winner, and what failed.

const ranking = { kind: "ideas", by: null };

function drawScores(data, part) {
  const kinds = {
    ideas: data.scores.ideas,
    tags: data.scores.tags,
    mutators: data.mutators,
    models: data.scores.models,
  };
  const change = (setting) => {
    Object.assign(ranking, setting);
    keepingFocus(part, () => drawScores(data, part));
  };
  const sorter = (name, by = name) =>
    h(
      "button.sort",
      { "aria-pressed": ranking.by === by, onclick: () => change({ by: ranking.by === by ? null : by }) },
      name,
    );
  const rows = ranking.by
    ? d3.sort(kinds[ranking.kind], (score) => -(score[ranking.by] ?? 0))
    : kinds[ranking.kind];
  const cells = (score) => [
    [h("p.idea", { title: score.name }, score.name), score.tags.map((tag) => h("span.tag", tag))],
    count(score.trials),
    count(score.wins),
    score.gain ? times(score.gain) : "–",
    dollars(score.usd),
  ];
  const cut =
    ranking.kind === "ideas" &&
    rows.length < data.ideas_in_all &&
    ` These are the first ${rows.length} of ${count(data.ideas_in_all)}.`;
  const meaning =
    ranking.kind === "mutators"
      ? "A win is a new elite of its island."
      : "A win beats its parent, after its repairs and tuning.";
  fill(
    part,
    heading(
      "What worked",
      choices(Object.keys(kinds), ranking.kind, (kind) => change({ kind })),
    ),
    rows.length
      ? h(
          "div.scroll",
          { tabindex: 0 },
          table(
            ["", sorter("trials"), sorter("wins"), sorter("gain"), sorter("cost", "usd")],
            rows.map(cells),
          ),
        )
      : h("p.note", "Nothing of this kind has been tried."),
    h("p.note", `${meaning} The gain is the wins' mean speed-up over their parents.`, cut),
  );
}

function drawFacts(data, part) {
  const { explanation } = data;
  if (!explanation) return fill(part, heading("Seed and winner"), h("p.note", "Nothing has won yet."));
  const sides = [explanation.seed, explanation.winner];
  const row = (name, read, show = count) => {
    const values = sides.map((side) => (side ? read(side) : null));
    return values.some((value) => value != null) && [name, ...values.map((value) => orDash(value, show))];
  };
  const timing = (side) => side.timings.find(({ shape }) => shape === explanation.winner.shape);
  const kinds = Object.keys(explanation.winner.instructions ?? {}).filter((kind) =>
    sides.some((side) => side?.instructions?.[kind]),
  );
  const rows = [
    row("time", (side) => timing(side).time_us, duration),
    row("GB/s", (side) => timing(side).gb_per_s, d3.format(",.3~r")),
    row("TFLOP/s", (side) => timing(side).tflop_per_s, d3.format(",.3~r")),
    row("launches", (side) => side.launches),
    row("registers", (side) => side.registers),
    row("bytes spilled", (side) => side.spilled_bytes),
    row("bytes of shared memory", (side) => side.shared_bytes),
    ...kinds.map((kind) => row(`instructions: ${kind}`, (side) => side.instructions?.[kind])),
  ];
  const hint = kinds.length
    ? "instructions as compiled, not as executed"
    : [h("code", "evolve explain"), " adds the instructions"];
  const where = explanation.winner.timings.length > 1 ? `at ${explanation.winner.shape}` : "";
  fill(
    part,
    heading("Seed and winner", h("span.note", hint)),
    table([where, seedName(data), "winner"], rows.filter(Boolean)),
  );
}

function drawFailures({ failures, status }, part) {
  const most = d3.max(failures, (failure) => failure.count);
  const stage = (failure) =>
    h(
      "details",
      h(
        "summary.bar.failure",
        h("span", failure.stage),
        barFill(failure.count / most),
        h("span", count(failure.count)),
      ),
      h(
        "ul",
        failure.latest.map(([id, reason]) => h("li", link(id), " ", reason)),
      ),
    );
  const total = h(
    "span.note",
    `${count(d3.sum(failures, (failure) => failure.count))} of ${counted(status.attempts, "attempt")}`,
  );
  fill(
    part,
    heading("Failures by stage", total),
    failures.length ? failures.map(stage) : h("p.note", "No attempt has failed."),
  );
}
