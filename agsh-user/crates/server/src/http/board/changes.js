// The Changes tab, which lists what the selected run has changed, with the calls behind each change and its diff.

import { get, LoggedOut } from "./api.js";
import { area, el, explain, fill, paced, part, reconcile } from "./dom.js";

// Each load starts a process on the host, so a busy run's list is refreshed no more often than this.
const RELOAD_MS = 2000;
/** @type {Record<string, string>} */
const TONES = { made: "good", removed: "bad", changed: "accent", moved: "warn" };

const tab = part("tab-changes", HTMLInputElement);
let runId = "";

/** @param {string[]} ids @param {Changes} changes */
function callList(ids, { calls }) {
  /** @param {string} id */
  const item = (id) => el("span", "call", el("b", "", id), ` ${calls[id]?.verb ?? ""} ${calls[id]?.text ?? ""}`);
  const earlier = ids.length > 3 && el("span", "call", `and ${ids.length - 3} earlier calls`);
  return el("span", "calls", ...ids.slice(-3).reverse().map(item), earlier);
}

/** @param {{lines: string[], more: number}} diff */
function drawDiff({ lines, more }) {
  const firstHunk = lines.findIndex((line) => line.startsWith("@@"));
  // Of the header, only the modes say more than the row does.
  const shown = lines.filter(
    (line, index) => (firstHunk >= 0 && index >= firstHunk) || !/^(diff|---|\+\+\+) /.test(line),
  );
  /** @param {string} line */
  const draw = (line) => el("span", { "+": "added", "-": "deleted", "@": "faint" }[line.charAt(0)] ?? "", line || " ");
  if (shown.length === 0) return el("p", "faint", "There is no text to compare.");
  return el("pre", "diff", ...shown.map(draw), more > 0 && el("span", "faint", `and ${more} more lines`));
}

/** @param {ChangedFile} file @param {Changes} changes */
function drawFile(file, changes) {
  const name = `${file.from ? `${file.from} → ` : ""}${file.path}${file.directory ? "/" : ""}`;
  const row = [
    el("span", `pill ${TONES[file.change]}`, file.change),
    el("code", "", name),
    callList(file.calls, changes),
  ];
  const details = el("details", "", el("summary", "", ...row));
  const load = async () => {
    try {
      details.append(drawDiff(await get(`runs/${changes.run_id}/changes?${new URLSearchParams({ path: file.path })}`)));
    } catch (error) {
      details.append(el("p", "faint", explain(error)));
    }
  };
  details.addEventListener("toggle", load, { once: true });
  return el("li", "", details);
}

/** @param {Changes} changes */
function draw(changes) {
  const { run_id, summary, files, more, hosts } = changes;
  const undo = el("span", "faint", " To go back, run ", el("code", "", `agsh undo ${run_id}`), ".");
  fill(area("changes-summary"), `The run ${summary || "has changed nothing"}.`, files.length > 0 && undo);
  reconcile(
    area("changed"),
    files,
    (file) => JSON.stringify([run_id, file]),
    (file) => drawFile(file, changes),
  );
  /** @param {string} heading @param {string[]} items */
  const note = (heading, items) => items.length > 0 && el("p", "faint", `${heading}: ${items.slice(0, 20).join(", ")}`);
  /** @param {{host: string, calls: string[]}} reached */
  const host = ({ host, calls }) =>
    el("li", "", el("span", "pill", "reached"), el("code", "", host), callList(calls, changes));
  fill(
    area("changes-rest"),
    more > 0 && el("p", "faint", `${more} more changes are not listed.`),
    el("ul", "", ...hosts.map(host)),
    note("Changed by someone else meanwhile", changes.changed_by_others),
    note("Also changed, and not covered by undo", changes.elsewhere),
    note("Not kept at the start", changes.not_kept),
    note("May hold further changes", changes.unlisted),
  );
}

async function load() {
  const asked = runId;
  if (!asked || !tab.checked) return;
  try {
    /** @type {Changes} */
    const changes = await get(`runs/${asked}/changes`);
    if (asked === runId) draw(changes);
  } catch (error) {
    if (error instanceof LoggedOut) throw error;
    if (asked === runId) fill(area("changes-summary"), el("span", "faint", explain(error)));
  }
}

/** Loads the list again, if the tab is open. */
export const reloadChanges = paced(RELOAD_MS, load);
const loadSoon = paced(0, load);

/** @param {string} selected */
export function openChanges(selected) {
  if (selected !== runId) for (const id of ["changes-summary", "changed", "changes-rest"]) fill(area(id));
  runId = selected;
  loadSoon();
}

tab.addEventListener("change", loadSoon);
