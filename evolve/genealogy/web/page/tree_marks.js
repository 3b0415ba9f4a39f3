// Draws the family tree: its lanes, its edges and its dots.

function drawLanes(layout, lanes) {
  const { data, width } = layout;
  lanes.selectChildren().remove();
  const label = (text, x, y, kind) =>
    lanes.append("text").attr("class", kind).attr("x", x).attr("y", y).text(visible(text));
  label("seeds", 12, TREE.seeds - 14, "lane-name");
  for (const island of data.islands) {
    const [top, colour] = [layout.top(island), islandColour(data, island)];
    lanes
      .append("rect")
      .attr("class", "lane")
      .attr("y", top + 2)
      .attr("width", width)
      .attr("height", layout.lane - 4)
      .attr("rx", 8)
      .style("fill", colour);
    const letters = Math.floor(layout.lane / 9);
    const name = label(
      island.length > letters ? `${island.slice(0, letters - 1)}…` : island,
      0,
      0,
      "lane-name",
    );
    name
      .attr("transform", `translate(16,${top + layout.lane / 2}) rotate(-90)`)
      .style("text-anchor", "middle")
      .style("fill", colour);
    for (const us of layout.levels) {
      const y = top + layout.depth(us);
      label(duration(us), TREE.left - 14, y, "level");
      lanes
        .append("path")
        .attr("class", "rule")
        .attr("d", `M${TREE.left - 8},${y}H${width - 8}`);
    }
  }
  label("evaluation", 12, layout.height - TREE.axis / 2, "tick-name");
  const ticks = layout.x.ticks(width / 120).filter(Number.isInteger);
  for (const tick of ticks) label(count(tick), layout.x(tick), layout.height - TREE.axis / 2, "tick");
}

function drawEdges(layout, marks) {
  const { first, last } = layout;
  const curve = d3.line().curve(d3.curveBumpX).digits(1);
  const add = (kind, routes) =>
    marks.append("path").attr("class", kind).attr("d", routes.map(curve).join(""));
  const crosses = (parent, child) =>
    parent.evaluation && parent.evaluation <= last && child.evaluation >= first;
  let children = layout.nodes.filter((row) => row.parents.some((parent) => crosses(parent, row)));
  if (children.length > TREE.maxEdges)
    children =
      layout.shown.length > TREE.maxEdges
        ? children.filter((row) => row.outcome === "improved")
        : layout.shown;
  const from = (rows, pick) =>
    rows.flatMap((row) =>
      pick(row.parents)
        .filter((parent) => parent.evaluation)
        .map((parent) => layout.route(parent, row)),
    );
  const opacity = Math.max(0.06, Math.min(0.4, 4 / Math.sqrt(children.length + 1)));
  for (const [island, rows] of d3.group(children, (row) => row.island)) {
    const routes = from(rows, (parents) => parents.slice(0, 1)).map((points) => points.slice(-2));
    add("edge", routes).style("stroke", islandColour(layout.data, island)).style("opacity", opacity);
  }
  add(
    "edge crossover",
    from(children, (parents) => parents.slice(1)).map((points) => points.slice(-2)),
  ).style("opacity", 2 * opacity);
  const moves = layout.moves.filter((move) => move.evaluation >= first && move.row.evaluation <= last);
  const arrivals = moves.map((move) => layout.place(move.row, move.island, move.evaluation));
  add(
    "edge move",
    moves.map((move, at) => [layout.place(move.row), arrivals[at]]),
  ).style("opacity", 2 * opacity);
  const line = [...layout.path];
  add(
    "path crossover",
    from(line, (parents) => parents.slice(1)),
  );
  for (const kind of ["glow", "path"])
    add(
      kind,
      from(line, (parents) => parents.slice(0, 1)),
    );
  const r = layout.size * 0.7;
  marks
    .append("path")
    .attr("class", "arrival")
    .attr("d", arrivals.map(([x, y]) => `M${x - r},${y}l${r},${-r}l${r},${r}l${-r},${r}z`).join(""));
}

function drawNodes(layout, marks, selected) {
  // Thousands of dots are one path, of strokes that have no length and round ends.
  const dots = (rows, stroke) =>
    rows.map((row) => `M${layout.place(row).map((value) => value.toFixed(1))}${stroke}`).join("");
  const [rejected, others] = [true, false].map((wanted) =>
    layout.shown.filter((row) => (row.outcome === "rejected") === wanted),
  );
  const r = layout.size * 0.4;
  marks
    .append("path")
    .attr("class", "rejected")
    .attr("d", dots(rejected, `m${-r},${-r}l${2 * r},${2 * r}m0,${-2 * r}l${-2 * r},${2 * r}`));
  for (const isElite of [false, true]) {
    for (const [island, rows] of d3.group(
      others.filter((row) => (row.outcome === "improved") === isElite),
      (row) => row.island,
    )) {
      const dot = marks
        .append("path")
        .attr("class", isElite ? "dots elite" : "dots")
        .attr("d", dots(rows, "h0"));
      dot
        .style("stroke", islandColour(layout.data, island))
        .style("stroke-width", layout.size * (isElite ? 1.35 : 0.85));
    }
  }
  let free = Infinity; // labels are placed from the winner backwards, wherever there is room
  for (const row of [...layout.path].filter((step) => step.evaluation)) {
    const [[x, y], isWinner] = [layout.place(row), row === layout.data.winner];
    marks
      .append("circle")
      .attr("class", "step")
      .attr("data-id", row.candidate)
      .attr("cx", x)
      .attr("cy", y)
      .attr("r", isWinner ? 8 : 2 + layout.size / 2.5);
    if (row.time_us && x < free) {
      const text = marks
        .append("text")
        .attr("class", "step-time")
        .text((isWinner ? "★ " : "") + duration(row.time_us));
      text.attr("x", x).attr("y", y - 15);
      free = x - 64;
    }
  }
  if (selected?.evaluation) {
    const [x, y] = layout.place(selected);
    marks.append("circle").attr("class", "ring selected").attr("cx", x).attr("cy", y).attr("r", 12);
  }
}
