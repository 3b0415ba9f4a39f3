// Computes positions in the family tree. Islands are lanes, in which higher is faster,
// and evaluations run to the right.

const TREE = { left: 112, right: 48, seeds: 42, axis: 26, rejected: 22, pad: 22, reach: 14, maxEdges: 4000 };

class TreeLayout {
  constructor(data, width) {
    this.data = data;
    this.nodes = d3.sort(
      data.rows.filter((row) => row.evaluation),
      (row) => row.evaluation,
    );
    this.path = new Set();
    for (let row = data.winner; row; row = row.parents[0]) this.path.add(row);
    this.moves = data.migrations.map(([id, island, evaluation]) => ({
      row: data.byId.get(id),
      island,
      evaluation: evaluation + 0.4,
    }));
    this.arrivals = d3.group(
      this.moves,
      (move) => move.row,
      (move) => move.island,
    );
    this.lane = Math.max(96, Math.min(190, 340 / data.islands.length));
    this.width = width;
    this.height = TREE.seeds + this.lane * data.islands.length + TREE.axis;
    this.unzoomedX = d3.scaleLinear([0.5, data.status.evaluations + 0.5], [TREE.left, width - TREE.right]);
    // Most kernels are close to the best, so the scale gives those the most room.
    const timed = d3.sort(this.nodes.filter((row) => row.island && row.time_us).map((row) => row.time_us));
    const [fastest = 1, slowest = 1] = [timed[0], timed[Math.ceil(0.98 * (timed.length - 1))]];
    const depth = d3
      .scaleSqrt([0, Math.log(slowest / fastest) || 1], [TREE.pad, this.lane - TREE.rejected - 6])
      .clamp(true);
    this.depth = (us) => (us ? depth(Math.log(us / fastest)) : this.lane - TREE.rejected / 2);
    this.levels = slowest > fastest ? [fastest, fastest * (slowest / fastest) ** 0.25, slowest] : [];
  }

  /** Applies a zoom's transform, and finds the nodes that are visible. */
  setView(view) {
    this.x = view.rescaleX(this.unzoomedX);
    [this.first, this.last] = [TREE.left - 16, this.width].map(this.x.invert);
    this.shown = this.nodes.filter((row) => row.evaluation >= this.first && row.evaluation <= this.last);
    this.size = Math.max(2.5, Math.min(9, 150 / Math.sqrt(this.shown.length + 1)));
  }

  top(island) {
    return TREE.seeds + this.lane * this.data.islands.indexOf(island);
  }

  place(row, island = row.island, evaluation = row.evaluation) {
    return [this.x(evaluation), island ? this.top(island) + this.depth(row.time_us) : TREE.seeds - 14];
  }

  /** Returns the points from a parent to its child, through its migration to the child's island. */
  route(parent, child) {
    const move = this.arrivals.get(parent)?.get(child.island)?.[0];
    const arrival = move?.evaluation < child.evaluation && this.place(parent, move.island, move.evaluation);
    return [this.place(parent), ...(arrival ? [arrival] : []), this.place(child)];
  }

  nearest([x, y]) {
    const distance = ([across, down]) => Math.hypot(across - x, down - y);
    const spots = [
      ...this.shown.map((row) => [row, distance(this.place(row)) - (this.path.has(row) ? 3 : 0)]),
      ...this.moves.map((move) => [move.row, distance(this.place(move.row, move.island, move.evaluation))]),
    ];
    const [row, away] = d3.least(spots, (spot) => spot[1]) ?? [];
    return away < TREE.reach ? row : null;
  }
}
