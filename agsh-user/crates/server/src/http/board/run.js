// The selected run's header: its details, its budget, and the buttons to pause, resume and kill it.

import { get, post } from "./api.js";
import { confirmKill } from "./confirm.js";
import { area, el, fill, onPress, part, runLink } from "./dom.js";
import { holder, OBSERVING, relative, secondsBetween, span, standing, title } from "./format.js";
import { showManifest } from "./manifest.js";

// The fraction of a limit at which its bar takes the warning colour.
const NEARLY_SPENT = 0.8;

/** @type {RunDetails | undefined} */
let shown;

/**
 * @param {string} name
 * @param {number} used
 * @param {number | null | undefined} limit
 * @param {(n: number) => string} write
 */
function gauge(name, used, limit, write) {
  const share = typeof limit === "number" ? Math.min(1, limit ? used / limit : 1) : 0;
  const bar = el("span", share < NEARLY_SPENT ? "accent" : "warn");
  bar.style.width = `${share * 100}%`;
  const of = typeof limit === "number" ? ` of ${write(limit)}` : " · no limit";
  const figure = el("p", "", el("strong", "", write(used)), of);
  return el("div", "card gauge", el("h3", "label", name), figure, el("div", "bar", bar));
}

export function isRunning() {
  return shown?.run.state === "running";
}

export function showBudget() {
  if (!shown) return;
  const { run, spent, manifest } = shown;
  /** @param {number} count */
  const write = (count) => count.toLocaleString();
  const isTimed = run.state !== "ended" || run.ended !== null;
  fill(
    area("budget"),
    gauge("Calls", spent.calls, manifest.limits.calls, write),
    manifest.model && gauge("Tokens", spent.tokens, manifest.limits.tokens, write),
    gauge("Children", spent.children, manifest.limits.children, write),
    isTimed && gauge("Time", secondsBetween(run.started, run.ended), manifest.limits.wall_time_seconds, span),
  );
}

/** @param {RunDetails} details @param {Me} me */
function showHead({ run, manifest }, me) {
  const { text, tone } = standing(run);
  /** @param {string} name @param {Node | string} value */
  const fact = (name, value) => el("span", "", el("span", "faint", `${name} `), value);
  fill(area("run-title"), el("span", `status ${tone}`, text), el("span", "name", title(run)));
  fill(
    area("run-facts"),
    fact("run", el("code", "", run.run_id)),
    run.parent_run_id && fact(relation(run), runLink(run.parent_run_id, "", el("code", "", run.parent_run_id))),
    fact("as", holder(run)),
    fact("in", el("code", "", run.workspace)),
    run.enforcement === OBSERVING
      ? el("span", "pill warn", "only observed: its manifest is not enforced")
      : fact("held by", run.enforcement),
    fact("autonomy", String(manifest.limits.autonomy ?? 2)),
    fact("started", relative(run.started)),
    ...Object.entries(run.scope).map(([key, value]) => el("span", "pill", `${key}:${value}`)),
  );
  const controls = me.scopes.includes("runs:control") && (me.uid === 0 || me.uid === run.uid);
  area("pause").hidden = !controls || run.state !== "running";
  area("resume").hidden = !controls || run.state !== "paused";
  area("kill").hidden = !controls || run.state === "ended";
}

/** Hides the displayed run unless it is `runId`, so that no button acts on the wrong run. @param {string} runId */
export function turnTo(runId) {
  area("no-run").hidden = Boolean(runId);
  if (shown?.run.run_id === runId) return;
  shown = undefined;
  area("run").hidden = true;
}

/** @param {() => string} selected @param {Me} me */
export async function loadRun(selected, me) {
  const runId = selected();
  if (!runId || shown?.run.state === "ended") return;
  /** @type {RunDetails} */
  const details = await get(`runs/${runId}`);
  if (runId !== selected()) return;
  if (!shown) showManifest(details);
  if (shown?.run.state !== details.run.state) showHead(details, me);
  shown = details;
  showBudget();
  area("run").hidden = false;
}

for (const action of ["pause", "resume"]) {
  onPress(part(action, HTMLButtonElement), () => post(`runs/${shown?.run.run_id}/${action}`));
}
onPress(part("kill", HTMLButtonElement), async () => {
  const runId = shown?.run.run_id;
  if (runId && (await confirmKill("Kill this run?", [runId]))) await post(`runs/${runId}/kill`);
});

/** @param {Run} run */
function relation({ engine, server }) {
  if (server) return `server ${server} of`;
  return engine ? "engine of" : "child of";
}
