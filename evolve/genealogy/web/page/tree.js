// Handles zoom, pan, the pointer and the keyboard in the family tree.

class Tree {
  constructor(part) {
    this.part = part;
    this.view = d3.zoomIdentity;
    this.zoom = d3.zoom().on("zoom", ({ transform }) => {
      this.view = transform;
      this.drawSoon();
    });
    // The wheel scrolls the page, unless the tree has the focus or the wheel is a pinch.
    this.zoom.filter((event) =>
      event.type === "wheel" ? event.ctrlKey || document.activeElement === this.svg.node() : !event.button,
    );
    const keys =
      "Left and right arrows follow parents and children, up and down step through all, " +
      "Enter opens one, plus and minus zoom.";
    this.svg = d3
      .create("svg")
      .attr("tabindex", 0)
      .attr("role", "application")
      .attr("aria-label", `Family tree. ${keys}`)
      .call(this.zoom);
    const under = (event) => this.layout?.nearest(d3.pointer(event, this.svg.node()));
    this.svg
      .on("pointermove", (event) => this.point(under(event)))
      .on("pointerleave blur", () => this.point(null));
    this.svg.on("click", (event) => this.open(under(event))).on("keydown", (event) => this.press(event));
    this.lanes = this.svg.append("g");
    this.marks = this.svg
      .append("svg")
      .attr("x", TREE.left - 16)
      .append("g")
      .attr("transform", `translate(${16 - TREE.left})`);
    this.ring = this.svg.append("circle").attr("class", "ring").attr("r", 10).attr("display", "none");
    this.tip = h("div.tip", { role: "status", hidden: "" });
    const button = (text, label, action) => h("button", { "aria-label": label, onclick: action }, text);
    const key = (kind, text) => h("span.key", h(`i.${kind}`), text);
    fill(
      part,
      heading(
        "Family tree",
        h(
          "span.note.keys",
          key("path", "the winner's path"),
          key("elite", "new elite"),
          key("move", "migration"),
          key("crossover", "crossover"),
          key("rejected", "rejected"),
        ),
        h(
          "div.choices",
          button("−", "Zoom out", () => this.scale(1 / 2)),
          button("+", "Zoom in", () => this.scale(2)),
          button("all", "Show all", () => this.scale(0)),
        ),
      ),
      h("div.tree", this.svg.node(), this.tip),
    );
  }

  update(data) {
    const layout = (this.layout = new TreeLayout(data, this.part.querySelector(".tree").clientWidth));
    const extent = [
      [TREE.left, 0],
      [layout.width - TREE.right, layout.height],
    ];
    this.zoom
      .scaleExtent([1, Math.max(4, layout.nodes.length / 10)])
      .extent(extent)
      .translateExtent(extent);
    this.svg.attr("width", layout.width).attr("height", layout.height);
    this.cursor = data.byId.get(this.cursor?.id);
    this.draw();
  }

  select(row) {
    this.selected = row?.id;
    if (row?.evaluation) this.reveal(row);
    this.draw();
  }

  drawSoon() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.draw();
    });
  }

  draw() {
    const { layout, marks } = this;
    layout.setView(this.view);
    drawLanes(layout, this.lanes);
    marks.selectChildren().remove();
    drawEdges(layout, marks);
    drawNodes(layout, marks, layout.data.byId.get(this.selected));
    this.point(this.cursor);
  }

  point(row) {
    this.cursor = row;
    this.tip.hidden = !row;
    this.ring.attr("display", row ? null : "none");
    this.svg.style("cursor", row ? "pointer" : null);
    if (!row) return;
    const [x, y] = this.layout.place(row);
    this.ring.attr("cx", x).attr("cy", y);
    fill(
      this.tip,
      h("b", row.time_us ? duration(row.time_us) : row.outcome),
      ` ${row.mutator} `,
      h("code", row.candidate),
      h("p", row.hint),
    );
    this.tip.style.left = `${Math.max(0, Math.min(x - 40, this.layout.width - 340))}px`;
    this.tip.style.top = `${y + 18}px`;
  }

  open(row) {
    if (row) location.hash = row.candidate;
  }

  scale(factor) {
    this.svg.call(this.zoom.scaleTo, this.view.k * factor, this.cursor && this.layout.place(this.cursor));
  }

  reveal(row) {
    const x = this.view.applyX(this.layout.unzoomedX(row.evaluation));
    if (x < TREE.left || x > this.layout.width - TREE.right)
      this.svg.call(this.zoom.translateTo, this.layout.unzoomedX(row.evaluation), 0);
  }

  press(event) {
    const row = this.cursor ?? this.layout.data.byId.get(this.selected);
    const judged = (rows) => rows.filter(({ evaluation }) => evaluation);
    const beside = (step) => this.layout.nodes[this.layout.nodes.indexOf(row) + step];
    const go = (pick) => () => {
      const next = row?.evaluation ? (pick() ?? row) : (this.layout.data.winner ?? this.layout.nodes[0]);
      if (next) this.reveal(next);
      this.point(next);
    };
    const action = {
      ArrowLeft: go(() => judged(row.parents)[0]),
      ArrowRight: go(() =>
        d3.least(judged(row.children), (child) =>
          this.layout.path.has(child) ? 0 : (child.time_us ?? Infinity),
        ),
      ),
      ArrowUp: go(() => beside(-1)),
      ArrowDown: go(() => beside(1)),
      Enter: () => this.open(this.cursor),
      "+": () => this.scale(2),
      "=": () => this.scale(2),
      "-": () => this.scale(1 / 2),
      0: () => this.scale(0),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }
}
