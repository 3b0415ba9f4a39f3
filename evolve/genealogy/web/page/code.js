// Shows source and diffs, with syntax colouring.

const CONTEXT_LINES = 3;
const LONGEST_COLOURED = 200_000;

/** Returns each line as [text, token type] pairs. A string that holds C++ or CUDA is coloured as C++. */
function colouredLines(source) {
  const lines = [[]];
  const add = (token, kind) => {
    if (Array.isArray(token)) return token.forEach((part) => add(part, kind));
    if (typeof token !== "string") {
      const isCpp =
        token.type === "triple-quoted-string" &&
        /extern "C"|__global__|__device__|#include/.test(token.content);
      if (!isCpp) return add(token.content, token.alias === "string" ? "string" : token.type);
      const [, opening, code, closing] = token.content.match(/^(\w*...)([^]*)(...)$/);
      add(opening, "string");
      add(Prism.tokenize(code, Prism.languages.cpp));
      return add(closing, "string");
    }
    token
      .split("\n")
      .forEach((text, at) => (at ? lines.push([[text, kind]]) : lines.at(-1).push([text, kind])));
  };
  add(source.length > LONGEST_COLOURED ? source : Prism.tokenize(source, Prism.languages.python));
  return lines;
}

function codeLine(parts, kind, number, sign = " ") {
  const text = parts.map(([text, token]) => (token ? h("span", { "data-token": token }, text) : text));
  return h(`div.${kind}`, h("span.number", number), h("span.sign", sign), h("span.text", text));
}

function sourceView(source) {
  return h(
    "div.code",
    colouredLines(source).map((parts, at) => codeLine(parts, "same", at + 1)),
  );
}

function diffView(before, after) {
  const patch = Diff.structuredPatch("", "", before, after, "", "", {
    context: CONTEXT_LINES,
    timeout: 2000,
  });
  if (!patch)
    return [h("p.note", "The two differ too much for a diff. This is the new file."), sourceView(after)];
  const [oldLines, newLines] = [before, after].map(colouredLines);
  const hunk = ({ oldStart, newStart, lines }) => [
    h("div.gap", `line ${newStart}`),
    lines.map(([sign]) => {
      if (sign === "\\") return null; // the remark on a missing last line end
      if (sign === "-") return codeLine(oldLines[oldStart++ - 1], "removed", "", "−");
      if (sign === " ") oldStart++;
      return codeLine(newLines[newStart - 1], sign === "+" ? "added" : "same", newStart++, sign);
    }),
  ];
  return h("div.code", patch.hunks.map(hunk));
}
