// Charts each island's best time over the campaign.

const MEASURES = { evaluations: "evaluations", hours: "hours", dollars: "usd" };
let measure = "evaluations";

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
  const latest = [...d3.group(data.progress, (point) => point.island).values()].map((points) => ({
    ...points.at(-1),
    ...data.now,
  }));
  const colour = (point) => islandColour(data, point.island);
  const baselines = [
    ["eager", data.status.eager_us],
    ["torch.compile", data.status.compiled_us],
  ].filter(([, us]) => us);
  const tip = (point) => visible(`${point.island}: ${duration(point.time_us)}\n${point.id}`);
  const plot = chart(part, `Each island's best time against ${measure}`, {
    x: { label: measure, domain: [0, data.now[x]], ticks: 6 },
    y: {
      type: "log",
      label: null,
      ticks: logTicks([...data.progress.map((point) => point.time_us), ...baselines.map(([, us]) => us)]),
      tickFormat: duration,
      grid: true,
      inset: 10,
    },
    color: { type: "identity" },
    marks: [
      Plot.ruleY(baselines, { y: "1", stroke: "var(--dim)", strokeDasharray: "3 4" }),
      baselines.map(([name, us], at) =>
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
        strokeWidth: (point) =>
          2 + Math.min(4, 2 * (data.islands.length - 1 - data.islands.indexOf(point.island))),
        strokeOpacity: 0.85,
        curve: "step-after",
      }),
      Plot.dot(data.progress, {
        x,
        y: "time_us",
        fill: colour,
        r: 3.5,
        href: (point) => `#${point.id}`,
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
