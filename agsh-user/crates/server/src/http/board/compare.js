// The Compare tab, which shows how the selected run differs from another.

import { get } from "./api.js";
import { area, complain, el, fill, part, runLink } from "./dom.js";
import { title } from "./format.js";

/** @type {Record<string, string>} */
const PARTS = { manifest: "Manifest", command: "Command", call: "Calls", effect: "Effects", ending: "Ending" };
// Titles are truncated because a run's command can be a whole script.
const TITLE_CHARS = 60;

const choice = part("other", HTMLSelectElement);
let [own, offered] = ["", ""];

/**
 * Fills the drop-down with every run except the selected one, newest first.
 * @param {Run[]} runs
 * @param {string} selected
 */
export function offerRuns(runs, selected) {
  const others = runs.filter((run) => run.run_id !== selected).reverse();
  const [chosen, version] = [own === selected ? choice.value : "", `${selected} ${others.map((run) => run.run_id)}`];
  if (own !== selected) fill(area("differences"));
  own = selected;
  if (version === offered) return;
  offered = version;
  /** @param {Run} run */
  const option = (run) => new Option(`${run.run_id} · ${title(run).slice(0, TITLE_CHARS)}`, run.run_id);
  fill(choice, new Option("Compare with…", ""), ...others.map(option));
  choice.value = chosen;
}

/** @param {Difference} difference */
function row({ a, b }) {
  /** @param {DiffSide | null} side @param {string} tone */
  const cell = (side, tone) =>
    el(
      "div",
      side ? tone : "",
      side && el("code", "", side.text),
      side?.seq ? el("small", "faint", ` #${side.seq}`) : "",
    );
  return el("div", "pair", cell(a, "ours"), cell(b, "theirs"));
}

/** @param {Diff} diff */
function draw({ a, b, first, differences, more, calls_alike, notes }) {
  /** @param {string} heading @param {Difference[]} rows */
  const section = (heading, rows) => rows.length > 0 && el("section", "", el("h3", "label", heading), ...rows.map(row));
  const names = [a, b].map((runId) => el("div", "", runLink(runId, "", el("code", "", runId))));
  /** @param {string} name */
  const of = (name) => differences.filter((difference) => difference.part === name);
  fill(
    area("differences"),
    el("p", "", first ? `${calls_alike} calls are alike.` : `The two runs did the same, in ${calls_alike} calls.`),
    first && el("div", "pair", ...names),
    first && section(`First divergence: ${PARTS[first.part]}`, [first]),
    ...Object.entries(PARTS).map(([name, heading]) => section(heading, of(name))),
    more > 0 && el("p", "faint", `${more} more differences are not listed.`),
    ...notes.map((note) => el("p", "faint", `Note: ${note}.`)),
  );
}

async function compare() {
  const [a, b] = [own, choice.value];
  fill(area("differences"));
  if (!b) return;
  /** @type {Diff} */
  const diff = await get(`runs/${a}/diff/${b}`);
  if (a === own && b === choice.value) draw(diff);
}

for (const control of [choice, area("tab-compare")])
  control.addEventListener("change", () => compare().catch(complain));
