// These scripts are joined into one module. Text reaches the page only as text nodes, and never as markup.

/** Returns an element, such as `h("p.note", {title}, "text")`. Children may be lists, null or false. */
function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (name === "style") element.style.cssText = value;
    else if (value != null) element.setAttribute(name, value);
  }
  return fill(element, rest);
}

/** Replaces an element's children. Strings become text nodes. */
function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false)
      element.append(child instanceof Node ? child : visible(String(child)));
  }
  return element;
}

/** Returns text with its control characters, and those that reorder text, as escapes. */
function visible(text) {
  const unseen = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
  return text.replace(unseen, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

const byId = (id) => document.getElementById(id);
const count = d3.format(",");
const percent = d3.format(".0%");
const times = (ratio) => `${ratio.toFixed(ratio < 100 ? 2 : 0)}×`;
const between = ([low, high]) => `${low.toFixed(2)} to ${high.toFixed(2)}`;
const dollars = (usd) => `$${usd.toFixed(usd > 0 && usd < 0.01 ? 4 : 2)}`;
const plural = (noun) => `${noun.replace(/y$/, "ie")}s`;
const counted = (number, noun) => `${count(number)} ${number === 1 ? noun : plural(noun)}`;
const duration = (us) =>
  us == null ? "–" : us < 1000 ? `${us.toFixed(1)} µs` : `${(us / 1000).toFixed(2)} ms`;
const link = (id, ...content) => h("a", { href: `#${id}` }, content.length ? content : h("code", id));
const islandColour = (data, name) =>
  name ? `var(--island-${data.islands.indexOf(name) % 6})` : "var(--dim)";
const seedName = (data) => (data.explanation?.seed?.id === data.story[0]?.id ? "seed" : "fastest seed");
const orDash = (value, show = count) => (value == null ? "–" : show(value));
const barFill = (share) => h("span", h("i", { style: `width: ${100 * share}%` }));
const swatch = (colour) => h("i.swatch", { style: `background: ${colour}` });

function heading(title, ...tools) {
  return h("div.heading", h("h2", title), tools);
}

/** Returns a group of buttons, with the chosen one pressed. */
function choices(names, chosen, choose) {
  const button = (name) =>
    h("button", { "aria-pressed": name === chosen, onclick: () => choose(name) }, name);
  return h("div.choices", { role: "group" }, names.map(button));
}

function table(head, rows) {
  const line = (cells, tag) =>
    h(
      "tr",
      cells.map((cell) => h(tag, cell)),
    );
  return h(
    "table",
    h("thead", line(head, "th")),
    h(
      "tbody",
      rows.map((cells) => line(cells, "td")),
    ),
  );
}

/** Draws part of the page again, and keeps its focus, its scrolling and its open details. */
function keepingFocus(part, draw) {
  const stops = () => [...part.querySelectorAll("a, button, summary, [tabindex]")];
  const place = stops().indexOf(document.activeElement);
  const opened = [...part.querySelectorAll("details")].map((details) => details.open);
  const scrolled = [...part.querySelectorAll(".scroll")].map((box) => box.scrollTop);
  draw();
  part.querySelectorAll("details").forEach((details, at) => (details.open = opened[at] ?? false));
  part
    .querySelectorAll(".scroll")
    .forEach((box, at) => (box.scrollTop = scrolled[at] ?? (box.matches(".story") ? box.scrollHeight : 0)));
  if (!part.contains(document.activeElement)) stops()[place]?.focus({ preventScroll: true });
}
