// Each island's best time as the campaign went on, and the roofline.

const MEASURES = { evaluations: "evaluations", hours: "hours", dollars: "usd" };
let measure = "evaluations";

function chart(part, description, options) {
  const width = part.clientWidth - 2 * parseFloat(getComputedStyle(part).paddingLeft);
  return Plot.plot({
    width,
    height: 280,
    marginLeft: 64,
    marginRight: 24,
    marginBottom: 38,
    ariaLabel: description,
    ...options,
  });
}

/** A few round values, evenly spread on a log scale. */
function logTicks(values) {
  const [low, high] = d3.extent(values);
  const spread = d3.range(0.04, 1, 0.23).map((share) => low * (high / low) ** share);
  return [...new Set(spread.map((value) => Number(value.toPrecision(high / low > 1.5 ? 2 : 3))))];
}

function drawProgress(data, part) {
  const x = MEASURES[measure];
  const choose = (name) => {
    measure = name;
    keepingFocus(part, () => drawProgress(data, part));
  };
  const title = heading("Best time", choices(Object.keys(MEASURES), measure, choose));
  if (!data.progress.length || !data.now[x]) {
    return fill(
      part,
      title,
      h(
        "p.note",
        data.progress.length ? `No ${measure} are on record.` : "No island has a timed kernel yet.",
      ),
    );
  }
  const latest = [...d3.group(data.progress, (one) => one.island).values()].map((points) => ({
    ...points.at(-1),
    ...data.now,
  }));
  const colour = (one) => islandColour(data, one.island);
  const rivals = [
    ["eager", data.status.eager_us],
    ["torch.compile", data.status.compiled_us],
  ].filter(([, us]) => us);
  const tip = (one) => visible(`${one.island}: ${duration(one.time_us)}\n${one.id}`);
  const plot = chart(part, `Each island's best time against ${measure}`, {
    x: { label: measure, domain: [0, data.now[x]], ticks: 6 },
    y: {
      type: "log",
      label: null,
      ticks: logTicks([...data.progress.map((one) => one.time_us), ...rivals.map(([, us]) => us)]),
      tickFormat: duration,
      grid: true,
      inset: 10,
    },
    color: { type: "identity" },
    marks: [
      Plot.ruleY(rivals, { y: "1", stroke: "var(--dim)", strokeDasharray: "3 4" }),
      rivals.map(([name, us], at) =>
        Plot.text([name], {
          y: us,
          frameAnchor: at ? "right" : "left",
          dx: at ? 0 : 6,
          dy: -8,
          fill: "var(--dim)",
        }),
      ),
      Plot.line([...data.progress, ...latest], {
        x,
        y: "time_us",
        z: "island",
        stroke: colour,
        strokeWidth: (one) =>
          2 + Math.min(4, 2 * (data.islands.length - 1 - data.islands.indexOf(one.island))),
        strokeOpacity: 0.85,
        curve: "step-after",
      }),
      Plot.dot(data.progress, {
        x,
        y: "time_us",
        fill: colour,
        r: 3.5,
        href: (one) => `#${one.id}`,
        title: tip,
      }),
    ],
  });
  for (const dot of plot.querySelectorAll("a")) dot.setAttribute("tabindex", -1); // the tree reaches them all
  fill(
    part,
    title,
    plot,
    h(
      "p.note.keys",
      data.islands.map((name) => h("span.key", swatch(islandColour(data, name)), name)),
    ),
  );
}

function drawRoofline(data, part) {
  const { shapes } = data.bench;
  // FLOPs are counted for products and convolutions only. Any other problem has just the memory roof.
  const counted = shapes.every((shape) => shape.flops);
  const work = (shape) => (counted ? shape.flops / 1e6 : shape.bytes / 1e3);
  const across = (shape) => (counted ? shape.flops / shape.bytes : shape.bytes);
  const points = shapes.flatMap((shape, at) => {
    const { eager_us, seed_us, best_us, baselines_us } = data.status.shapes[at];
    const steps = data.story.slice(1, -1).map((change) => ["", change.times_us[at]]);
    const named = [
      ...steps,
      ["eager", eager_us],
      ...Object.entries(baselines_us),
      ["seed", seed_us],
      ["winner", best_us],
    ];
    return named
      .filter(([, us]) => us)
      .map(([name, us]) => ({ name, shape: shape.label, x: across(shape), y: work(shape) / us }));
  });
  const peak =
    d3.max(
      shapes.filter((shape) => counted && shape.bound === "compute"),
      (shape) => work(shape) / shape.floor_us,
    ) ?? Infinity;
  const bandwidth = data.gb_per_s ?? d3.max(shapes, (shape) => shape.bytes / 1e3 / shape.floor_us);
  const ridge = (1e3 * peak) / bandwidth;
  const [low, high] = d3.extent([...shapes.map(across), ...(ridge < Infinity ? [ridge] : [])]);
  // The rate of arithmetic is on record only where it bounds a shape. Without it, the slope ends early.
  const corners = ridge < Infinity ? [low / 4, ridge, high * 4] : [low / 4, high * (counted ? 1 : 4)];
  const roof = corners.map((x) => [x, counted ? Math.min(peak, (x * bandwidth) / 1e3) : bandwidth]);
  const unit = counted ? "TFLOP/s" : "GB/s";
  const names = [...new Set(points.map((one) => one.name))].filter(Boolean);
  const colour = (name) =>
    ({ winner: "var(--gold)", seed: "var(--text)", "": "var(--line)" })[name] ??
    `var(--island-${(names.indexOf(name) + 2) % 6})`;
  const plot = chart(part, "The winner and its rivals under the roofline", {
    x: {
      type: "log",
      label: counted ? "FLOPs for each byte" : "bytes that a call must move",
      ticks: 4,
      inset: 12,
    },
    y: {
      type: "log",
      label: unit,
      grid: true,
      inset: 14,
      ticks: logTicks([...points.map((one) => one.y), ...roof.map(([, y]) => y)]),
      tickFormat: (value) => d3.format(",.3~r")(value),
    },
    color: { type: "identity" },
    marks: [
      Plot.areaY(roof, {
        x: "0",
        y2: "1",
        y1: d3.min([...points.map((one) => one.y), roof[0][1]]) / 1.3,
        fill: "var(--dim)",
        fillOpacity: 0.08,
      }),
      Plot.line(roof, { stroke: "var(--dim)", strokeWidth: 2 }),
      Plot.dot(points, {
        x: "x",
        y: "y",
        r: 6,
        fill: (one) => colour(one.name),
        stroke: "var(--card)",
        title: (one) =>
          visible(`${one.name || "an ancestor"} at ${one.shape}: ${one.y.toPrecision(3)} ${unit}`),
      }),
    ],
  });
  const keys = [...names, ...(data.story.length > 2 ? [""] : [])].map((name) =>
    h("span.key", swatch(colour(name)), name || "steps between"),
  );
  fill(
    part,
    heading(
      "Roofline",
      h(
        "span.note",
        `measured: ${count(Math.round(bandwidth))} GB/s`,
        peak < Infinity && ` and ${peak.toPrecision(3)} TFLOP/s`,
      ),
    ),
    plot,
    h("p.note.keys", keys),
  );
}
