// Renders the Markdown that models write. It makes nodes and never markup, loads no image, and shows where a link leads.

import { el } from "./dom.js";

// Each alternative is bounded, so that no text makes a match slow.
const INLINE =
  /`([^`\n]{1,500})`|\*\*([^*\n]{1,500})\*\*|(?<![\w*])\*([^*\s][^*\n]{0,500})\*(?!\w)|\[([^\]\n]{1,200})\]\((https?:\/\/[^\s)]{1,2000})\)/g;
const FENCE = /^\s*(```|~~~)/;
const HEADING = /^#{1,6} +(.*)/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +(.*)/;
const TABLE_RULE = /^[ :|-]+$/;

/** @param {string} text @returns {(Node | string)[]} */
function inline(text) {
  /** @type {(Node | string)[]} */
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    const [whole, code, strong, emphasis, label, url = ""] = match;
    nodes.push(text.slice(end, match.index));
    end = match.index + whole.length;
    if (code) nodes.push(el("code", "", code));
    else if (strong) nodes.push(el("strong", "", ...inline(strong)));
    else if (emphasis) nodes.push(el("em", "", emphasis));
    else {
      const link = Object.assign(el("a", "", url), { href: url, target: "_blank", rel: "noreferrer" });
      nodes.push(`${label} (`, link, ")");
    }
  }
  return [...nodes, text.slice(end)];
}

/** @param {string} line */
function listItem(line) {
  const [, indent = "", marker = "", text = ""] = ITEM.exec(line) ?? [];
  const item = el("li", "", ...inline(text));
  item.style.marginLeft = `${Math.min(indent.length, 12) / 2}em`;
  item.style.listStyleType = /\d/.test(marker) ? "decimal" : "disc";
  if (/\d/.test(marker)) item.value = Number.parseInt(marker, 10);
  return item;
}

/** @param {string[]} lines */
function table(lines) {
  /** @param {string} line @param {number} index */
  const row = (line, index) => {
    const cells = line
      .trim()
      .replace(/^\||\|$/g, "")
      .split("|");
    return el("tr", "", ...cells.map((cell) => el(index ? "td" : "th", "", ...inline(cell.trim()))));
  };
  return el("table", "", ...lines.filter((line) => !TABLE_RULE.test(line)).map(row));
}

/** @param {string} text Text with its control characters already escaped. */
export function markdown(text) {
  const lines = text.split("\n");
  /** @type {HTMLElement[]} */
  const blocks = [];
  let at = 0;
  /** @param {(line: string) => boolean} belongs */
  const take = (belongs) => {
    const first = at;
    while (at < lines.length && belongs(lines[at] ?? "")) at++;
    return lines.slice(first, at);
  };
  /** @param {string} line */
  const isPlain = (line) => Boolean(line.trim()) && ![FENCE, HEADING, ITEM, /^[>|]/].some((start) => start.test(line));
  while (at < lines.length) {
    const line = lines[at] ?? "";
    if (FENCE.test(line)) {
      at++;
      blocks.push(el("pre", "", take((next) => !FENCE.test(next)).join("\n")));
      at++;
    } else if (HEADING.test(line)) {
      blocks.push(el("h4", "", ...inline(HEADING.exec(line)?.[1] ?? "")));
      at++;
    } else if (ITEM.test(line)) {
      blocks.push(el("ol", "", ...take((next) => ITEM.test(next)).map(listItem)));
    } else if (line.startsWith("|")) {
      blocks.push(table(take((next) => next.startsWith("|"))));
    } else if (line.startsWith(">")) {
      const quoted = take((next) => next.startsWith(">")).map((next) => next.replace(/^> ?/, ""));
      blocks.push(el("blockquote", "", ...inline(quoted.join("\n"))));
    } else if (line.trim()) {
      blocks.push(el("p", "", ...inline(take(isPlain).join("\n"))));
    } else {
      at++;
    }
  }
  return blocks;
}
