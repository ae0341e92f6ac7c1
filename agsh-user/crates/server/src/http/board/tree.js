// The tree of runs, in which each child appears under its parent.

import { area, el, reconcile, runLink } from "./dom.js";
import { holder, OBSERVING, relative, standing, title } from "./format.js";

// Deeper runs are still listed in order, but the pane has no room to indent them further.
const MAX_INDENT = 6;

/** @typedef {{run: Run, depth: number}} Row */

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
  const labels = Object.entries(run.scope).map(([key, value]) => el("span", "pill", `${key}:${value}`));
  if (run.enforcement === OBSERVING) labels.unshift(el("span", "pill warn", "only observed"));
  const link = runLink(
    run.run_id,
    depth ? "run child" : "run",
    el("span", `dot ${tone}`),
    el("span", "name", title(run)),
    isAsking ? el("span", "pill warn", "asks") : relative(run.started),
    el("span", "about", `${holder(run)} · ${text}`),
    Object.assign(el("span", "about", run.workspace.split("/").slice(-2).join("/")), { title: run.workspace }),
    labels.length > 0 && el("span", "labels", ...labels),
  );
  link.style.setProperty("--depth", String(Math.min(depth, MAX_INDENT)));
  return link;
}

/** @param {Run[]} runs @param {string} selected @param {Set<string>} asking The ids of runs with a pending request. */
export function showTree(runs, selected, asking) {
  const shown = families(runs);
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
  const links = [...area("tree").querySelectorAll("a")];
  const current = links.find((link) => link.hash === `#${selected}`);
  for (const link of links) {
    link.ariaCurrent = String(link === current);
    // The whole list is one stop for the Tab key, and the arrow keys move within it.
    link.tabIndex = link === (current ?? links[0]) ? 0 : -1;
  }
}

area("tree").addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const links = [...area("tree").querySelectorAll("a")];
  links[links.findIndex((link) => link.matches(":focus")) + step]?.focus();
});
