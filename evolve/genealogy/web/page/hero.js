// The top of the page: the winner against the baselines at each shape, its checks and its cost.

function drawHero(data, part) {
  const { status, bench } = data;
  fill(
    part,
    status.best
      ? headline(status, seedName(data))
      : h("div.headline", h("h2", "No correct, timed kernel yet")),
    status.best?.caveat && h("p.caveat", `Note that ${status.best.caveat}.`),
    h(
      "div.shapes",
      status.shapes.map((shape, at) =>
        bars(shape, bench.shapes[at], status.shapes.length > 1, seedName(data)),
      ),
    ),
    h("div.columns", list("Checked", checks(data)), list("Cost", costs(status))),
  );
}

function headline({ best, eager_us, compiled_us, baselines_us }, seed) {
  const baselines = [
    ["eager PyTorch", eager_us],
    ["torch.compile", compiled_us],
    ...Object.entries(baselines_us),
  ];
  const baseline = ([name, us]) => {
    if (!us) return h("div.figure", h("b", "–"), `${name}, not timed`);
    const isSlower = us < best.time_us;
    return h(
      isSlower ? "div.figure.slower" : "div.figure",
      h("b", times(us / best.time_us)),
      `${name}'s speed`,
      isSlower && ": slower",
    );
  };
  const overSeed = best.speedup_over_seed
    ? [h("b", times(best.speedup_over_seed)), `the ${seed}'s speed (${between(best.interval_over_seed)})`]
    : [h("b", duration(best.time_us)), "from no seed"];
  return h("div.headline", h("div.figure.lead", overSeed), baselines.map(baseline));
}

function bars(shape, { signature, floor_us, bound }, weighted, seed) {
  const baselines = Object.entries(shape.baselines_us).map(([name, us]) => [name, us, "baseline"]);
  const rows = [
    [seed, shape.seed_us, "baseline"],
    ["eager PyTorch", shape.eager_us, "baseline"],
    ...baselines,
    ["winner", shape.best_us, "winner"],
    [`floor (${bound})`, floor_us, "floor"],
  ].filter(([, us]) => us);
  const longest = d3.max(rows, ([, us]) => us);
  const bar = ([name, us, kind]) =>
    h(
      `div.bar.${kind}`,
      h("span", name),
      barFill(us / longest),
      h("span", duration(us)),
    );
  const label = weighted
    ? `${shape.label}, weight ${count(shape.weight)}`
    : shape.label === "default"
      ? signature
      : shape.label;
  return h(
    "div.shape",
    h("code", { title: signature }, label),
    rows.map(bar),
    shape.best_us && shape.best_us < floor_us
      ? h("p.note", "The floor comes from measured rates, so a kernel can beat it.")
      : null,
  );
}

function checks({ status, bench, verdict }) {
  const versions = ["PyTorch", "Triton"]
    .filter((name) => bench.facts[name])
    .map((name) => `${name} ${bench.facts[name]}`);
  const machine = [bench.hardware, ...versions].join(", ");
  if (!verdict) return [machine];
  const ranges = Object.entries(status.ranges).map(
    ([name, { low, high }]) => `${name} from ${low} to ${high}`,
  );
  const used =
    verdict.tolerance_used == null ? "" : `, using ${percent(verdict.tolerance_used)} of the tolerance`;
  return [
    machine,
    `Right at ${bench.precision} precision${used}`,
    ranges.length
      ? `Also at ${counted(verdict.probes, "other shape")}, with ${ranges.join(" and ")}`
      : "At the listed shapes only",
    status.recorded_calls > 0 && `Also on ${counted(status.recorded_calls, "recorded call")}`,
    ...status.best.assumptions.map((assumption) => `Assumes that ${assumption}`),
    status.best.sanitized
      ? "compute-sanitizer found no fault"
      : bench.device === "cuda" && "Not run under compute-sanitizer",
    verdict.notes.length > 0 &&
      h(
        "a",
        { href: `#${status.best.id}`, onclick: () => (preferredTab = "verdict") },
        `${counted(verdict.notes.length, "note")} from the judge`,
      ),
  ];
}

function costs(status) {
  const unpriced = status.unpriced_replies ? `, and ${count(status.unpriced_replies)} of unknown price` : "";
  const spend =
    status.tokens || status.usd
      ? `: ${counted(status.tokens, "token")}, ${dollars(status.usd)}`
      : ", none billed here";
  const { minutes } = status;
  const elapsed = minutes < 120 ? `${minutes.toFixed(1)} minutes` : `${(minutes / 60).toFixed(1)} hours`;
  return [
    `${counted(status.evaluations, "evaluation")} in ${elapsed}`,
    counted(status.replies, "reply") + (status.replies ? spend : "") + unpriced,
    `${counted(status.attempts, "attempt")}, ${counted(status.migrations, "migration")}`,
  ];
}

function list(title, lines) {
  return h(
    "div",
    h("h3", title),
    h(
      "ul",
      lines.filter(Boolean).map((line) => h("li", line)),
    ),
  );
}
