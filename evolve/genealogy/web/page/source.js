// Loads the data, from blocks in a report's own file or from the dashboard's server.

const isLive = !byId("overview");
const packs = new Map();

async function unpack(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function fetchJson(path) {
  const response = await fetch(path);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** Returns the overview, or null if nothing has changed since that version. */
async function loadOverview(version = "none") {
  const data = await (isLive ? fetchJson(`overview/${version}`) : unpack("overview"));
  if (!data) return null;
  const columns = Object.entries(data.attempts);
  data.rows = (data.attempts.id ?? []).map((_, at) => {
    const row = { children: [] };
    for (const [name, values] of columns) row[name] = values[at];
    return row;
  });
  data.byId = new Map();
  for (const row of data.rows) {
    row.parents = row.parents.map((at) => data.rows[at]);
    for (const parent of row.parents) parent.children.push(row);
    data.byId.set(row.id, row);
    if (row.candidate) data.byId.set(row.candidate, row);
  }
  data.winner = data.byId.get(data.status.best?.id);
  return data;
}

/** Returns an attempt's transcript, or null if the report had no room for it. */
async function loadAttempt(row) {
  if (isLive) return fetchJson(`attempt/${row.id}`);
  if (row.pack == null) return null;
  if (!packs.has(row.pack)) packs.set(row.pack, unpack(`pack-${row.pack}`));
  const { attempts, lines } = await packs.get(row.pack);
  const attempt = { ...attempts[row.id] };
  for (const name of ["prompt", "reply", "parent_source", "source"]) {
    attempt[name] &&= attempt[name]
      .flatMap(([start, length]) => lines.slice(start, start + length))
      .join("\n");
  }
  return attempt;
}
