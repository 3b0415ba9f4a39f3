// The changes that led from the seed to the winner.

function drawStory(data, part) {
  const refuted = new Map(
    (data.explanation?.claims ?? [])
      .filter((one) => one.borne_out === false)
      .map((one) => [`${one.step} ${one.tag}`, one.evidence]),
  );
  const hint =
    data.story.length > 1 &&
    !data.story.some((one) => one.worth) &&
    h("span.note", h("code", "evolve ablate"), " adds what each is worth");
  // A short story has room for its ideas in full.
  const told = data.story.filter((one) => !["seed", "tune"].includes(one.mutator)).length;
  const lines = Math.max(2, Math.floor((17 - 2 * data.story.length - told) / Math.max(1, told)));
  fill(
    part,
    heading(
      "How it got there",
      hint,
      data.story.length > 4 && h("span.note", `${count(data.story.length)} changes, the latest last`),
    ),
    data.story.length
      ? h(
          "ol.story.scroll",
          { style: `--lines: ${lines}` },
          data.story.map((change) => chapter(data, change, refuted)),
        )
      : h("p.note", "Nothing has won yet."),
  );
}

function chapter(data, change, refuted) {
  const tag = (name) => {
    const evidence = refuted.get(`${change.id} ${name}`);
    return evidence
      ? h("span.tag.refuted", { title: evidence }, `${name}: not borne out`)
      : h("span.tag", name);
  };
  const gain =
    change.gain &&
    h(
      `span.gain.${change.within_noise ? "noise" : change.gain > 1 ? "good" : "bad"}`,
      h("b", times(change.gain)),
      change.within_noise ? " within noise" : ` ${between(change.interval)}`,
    );
  const name =
    change.steps === 1
      ? change.mutator
      : change.mutator === "tune"
        ? `${change.steps} steps of tune`
        : `${change.mutator}, repaired`;
  const origin = [
    name,
    change.island && ` on ${change.island}`,
    change.model && ` by ${change.model}`,
    change.beside_us && `; the step before took ${duration(change.beside_us)} beside it`,
    change.caveat && `; ${change.caveat}`,
  ];
  return h(
    "li",
    { style: `--mark: ${islandColour(data, change.island)}` },
    link(
      change.id,
      h("div.line", h("b.time", duration(change.time_us)), gain, h("span.note", origin)),
      h("p.idea", ideaOf(change)),
    ),
    h("div.line", change.mutator !== "tune" && change.idea.tags.map(tag), worthOf(change.worth)),
  );
}

/** A crossover's own idea only names its parents. */
function ideaOf({ mutator, idea, mates }) {
  const [mate] = mates;
  if (mutator !== "crossover" || !mate) return idea.text;
  return [h("span.note", `With the ${duration(mate.time_us)} kernel of this idea: `), mate.idea];
}

function worthOf(worth) {
  if (!worth) return null;
  if (!worth.worth) return h("span.note.worth", { title: worth.reason }, "cannot be taken out alone");
  const figure = `worth ${times(worth.worth)} in the winner${worth.within_noise ? ", within noise" : ""}`;
  return h("span.worth", { title: `${between(worth.interval)}, on ${worth.hardware}` }, figure);
}
