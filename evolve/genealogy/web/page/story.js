// Lists the changes that led from the seed to the winner.

function drawStory(data, part) {
  const refuted = new Map(
    (data.explanation?.claims ?? [])
      .filter((claim) => claim.borne_out === false)
      .map((claim) => [`${claim.step} ${claim.tag}`, claim.evidence]),
  );
  const hint =
    data.story.length > 1 &&
    !data.story.some((change) => change.worth) &&
    h("span.note", h("code", "evolve ablate"), " adds what each is worth");
  // A short story has room for its ideas in full.
  const ideaCount = data.story.filter((change) => !["seed", "tune"].includes(change.role)).length;
  const lines = Math.max(2, Math.floor((17 - 2 * data.story.length - ideaCount) / Math.max(1, ideaCount)));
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
          data.story.map((change) => changeItem(data, change, refuted)),
        )
      : h("p.note", "Nothing has won yet."),
  );
}

function changeItem(data, change, refuted) {
  const tag = (name) => {
    const evidence = refuted.get(`${change.id} ${name}`);
    return evidence
      ? h("span.tag.refuted", { title: evidence }, `${name}: contradicted`)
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
      : change.role === "tune"
        ? `${change.steps} steps of ${change.mutator}`
        : `${change.mutator}, repaired`;
  const origin = [
    name,
    change.island && ` on ${change.island}`,
    change.model && ` by ${change.model}`,
    change.paired_us && `; the previous step took ${duration(change.paired_us)} in paired timing`,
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
    h("div.line", change.role !== "tune" && change.idea.tags.map(tag), ablationNote(change.worth)),
  );
}

/** Returns the idea to show. A crossover's own only names its parents, so it shows the second parent's. */
function ideaOf({ role, idea, other_parents }) {
  const [parent] = other_parents;
  if (role !== "crossover" || !parent) return idea.text;
  return [h("span.note", `With the ${duration(parent.time_us)} kernel of this idea: `), parent.idea];
}

function ablationNote(ablation) {
  if (!ablation) return null;
  if (!ablation.worth) return h("span.note.worth", { title: ablation.reason }, "cannot be taken out alone");
  const noise = ablation.within_noise ? ", within noise" : "";
  const figure = `worth ${times(ablation.worth)} in the winner${noise}`;
  return h("span.worth", { title: `${between(ablation.interval)}, on ${ablation.hardware}` }, figure);
}
