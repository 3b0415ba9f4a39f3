// Charts the winner and the baselines under the device's measured rates.

function drawRoofline(data, part) {
  const { shapes } = data.bench;
  // FLOPs are counted for matmuls and convolutions only. Any other problem has just the memory roof.
  const hasFlops = shapes.every((shape) => shape.flops);
  const work = (shape) => (hasFlops ? shape.flops / 1e6 : shape.bytes / 1e3);
  const xOf = (shape) => (hasFlops ? shape.flops / shape.bytes : shape.bytes);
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
      .map(([name, us]) => ({ name, shape: shape.label, x: xOf(shape), y: work(shape) / us }));
  });
  const peak =
    d3.max(
      shapes.filter((shape) => hasFlops && shape.bound === "compute"),
      (shape) => work(shape) / shape.floor_us,
    ) ?? Infinity;
  const bandwidth = data.gb_per_s ?? d3.max(shapes, (shape) => shape.bytes / 1e3 / shape.floor_us);
  const ridge = (1e3 * peak) / bandwidth;
  const [low, high] = d3.extent([...shapes.map(xOf), ...(ridge < Infinity ? [ridge] : [])]);
  // The rate of arithmetic is on record only where it bounds a shape. Without it, the slope ends early.
  const corners = ridge < Infinity ? [low / 4, ridge, high * 4] : [low / 4, high * (hasFlops ? 1 : 4)];
  const roof = corners.map((x) => [x, hasFlops ? Math.min(peak, (x * bandwidth) / 1e3) : bandwidth]);
  const unit = hasFlops ? "TFLOP/s" : "GB/s";
  const names = [...new Set(points.map((point) => point.name))].filter(Boolean);
  const colour = (name) =>
    ({ winner: "var(--gold)", seed: "var(--text)", "": "var(--line)" })[name] ??
    `var(--island-${(names.indexOf(name) + 2) % 6})`;
  const plot = chart(part, "The winner and the baselines under the roofline", {
    x: {
      type: "log",
      label: hasFlops ? "FLOPs for each byte" : "bytes that a call must move",
      ticks: 4,
      inset: 12,
    },
    y: {
      type: "log",
      label: unit,
      grid: true,
      inset: 14,
      ticks: logTicks([...points.map((point) => point.y), ...roof.map(([, y]) => y)]),
      tickFormat: (value) => d3.format(",.3~r")(value),
    },
    color: { type: "identity" },
    marks: [
      Plot.areaY(roof, {
        x: "0",
        y2: "1",
        y1: d3.min([...points.map((point) => point.y), roof[0][1]]) / 1.3,
        fill: "var(--dim)",
        fillOpacity: 0.08,
      }),
      Plot.line(roof, { stroke: "var(--dim)", strokeWidth: 2 }),
      Plot.dot(points, {
        x: "x",
        y: "y",
        r: 6,
        fill: (point) => colour(point.name),
        stroke: "var(--card)",
        title: (point) =>
          visible(`${point.name || "an ancestor"} at ${point.shape}: ${point.y.toPrecision(3)} ${unit}`),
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
