// Helpers for the progress chart and the roofline.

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

/** Returns a few round values, evenly spread on a log scale. */
function logTicks(values) {
  const [low, high] = d3.extent(values);
  const spread = d3.range(0.04, 1, 0.23).map((share) => low * (high / low) ** share);
  return [...new Set(spread.map((value) => Number(value.toPrecision(high / low > 1.5 ? 2 : 3))))];
}
