// The tree of runs, in which each child appears under its parent.

import { area, el, part, reconcile, runLink } from "./dom.js";
import { holder, relative, standing, title } from "./format.js";

// Deeper runs are still listed in order, but the pane has no room to indent them further.
const MAX_INDENT = 6;

/** @typedef {{run: Run, depth: number}} Row */

/** @param {Run} run @param {string} search */
function matches(run, search) {
  const labels = Object.entries(run.scope).map(([key, value]) => `${key}:${value}`);
  const words = [run.run_id, holder(run), title(run), run.workspace, standing(run).text, ...labels];
  return words.some((word) => word.toLowerCase().includes(search));
}

/** Returns the rows of each root run and its descendants, newest root first. @param {Run[]} runs */
function families(runs) {
  const known = new Set(runs.map((run) => run.run_id));
  /** @type {Map<string, Run[]>} */
  const children = new Map();
  for (const run of runs) {
    const parent = known.has(run.parent_run_id) ? run.parent_run_id : "";
    children.set(parent, [...(children.get(parent) ?? []), run]);
  }
  /** @param {Run} run @param {number} depth @returns {Row[]} */
  const rows = (run, depth) => [{ run, depth }, ...(children.get(run.run_id) ?? []).flatMap((r) => rows(r, depth + 1))];
  return (children.get("") ?? []).map((root) => rows(root, 0)).reverse();
}

/** @param {Row} row @param {boolean} isAsking */
function draw({ run, depth }, isAsking) {
  const { text, tone } = standing(run);
  const link = runLink(
    run.run_id,
    depth ? "run child" : "run",
    el("span", `dot ${tone}`),
    el("span", "name", title(run)),
    isAsking ? el("span", "pill warn", "asks") : relative(run.started),
    el("span", "about", `${holder(run)} · ${text}`),
  );
  link.style.setProperty("--depth", String(Math.min(depth, MAX_INDENT)));
  return link;
}

/** @param {Run[]} runs @param {string} selected @param {Set<string>} asking The ids of runs with a pending request. */
export function showTree(runs, selected, asking) {
  const search = part("search", HTMLInputElement).value.trim().toLowerCase();
  const shown = families(runs).filter((rows) => rows.some(({ run }) => matches(run, search)));
  /** @param {string} heading @param {boolean} isLive @returns {(string | Row)[]} */
  const group = (heading, isLive) => {
    const rows = shown.filter((rows) => rows.some(({ run }) => run.state !== "ended") === isLive).flat();
    return rows.length ? [heading, ...rows] : [];
  };
  reconcile(
    area("tree"),
    [...group("Live", true), ...group("Past", false)],
    (row) =>
      typeof row === "string" ? row : [row.run.run_id, row.run.state, row.depth, asking.has(row.run.run_id)].join(),
    (row) => (typeof row === "string" ? el("h2", "label", row) : draw(row, asking.has(row.run.run_id))),
  );
  for (const link of area("tree").querySelectorAll("a")) link.ariaCurrent = String(link.hash === `#${selected}`);
}
