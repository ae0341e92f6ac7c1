// The Timeline tab, which lists one run's events, newest first.

import { get } from "./api.js";
import { area, el, onPress, paced, part, reconcile } from "./dom.js";
import { clock, duration } from "./format.js";

// A run can log thousands of events a second. Older ones beyond this limit are dropped. "Earlier events" reloads them.
const KEPT_EVENTS = 1000;
const REDRAW_MS = 100;

/**
 * An event, and the matching `call_ended` event if it belongs to a finished call.
 * @typedef {{event: LogEvent, end?: LogEvent}} Item
 */
/** @typedef {{group: string, tone: string, badge: string, text: string, note?: string | undefined}} Look */

const show = part("show", HTMLSelectElement);
const earlier = part("earlier", HTMLButtonElement);
let view = { runId: "", events: /** @type {Map<number, LogEvent>} */ (new Map()), room: KEPT_EVENTS };

export function wantsAllowed() {
  return show.value === "everything";
}

/** @param {Item} item @returns {Look} */
function look({ event, end }) {
  const { kind, summary, verb, target = "" } = event;
  const denial = end?.denial ?? event.denial;
  if (denial) {
    const by = verb ? `the verb ${verb}` : event.process?.name;
    const note = [denial.rule, by && `tried by ${by}`].filter(Boolean).join(" · ");
    const group = event.quiet ? "detail" : "denial";
    return { group, tone: "bad", badge: `denied ${denial.operation}`, text: denial.target, note };
  }
  if (verb === "report" && !end?.error) {
    const badge = event.arguments?.includes('"kind":"decision"') ? "decision" : "report";
    return { group: "report", tone: "accent", badge, text: target };
  }
  if (verb) return { group: "verb", tone: end?.error ? "warn" : "", badge: verb, text: target, note: end?.error };
  if (kind === "kernel_allowed")
    return { group: "detail", tone: "good", badge: `allowed ${event.operation}`, text: target };
  const tone = /limit|lost|killed|paused|request_changed/.test(kind) ? "warn" : "";
  return { group: "other", tone, badge: kind.replaceAll("_", " "), text: summary };
}

/** @param {Item} item */
function isShown(item) {
  const { group } = look(item);
  if (show.value === "main") return group !== "detail";
  return wantsAllowed() || group === show.value || (show.value === "verb" && Boolean(item.event.verb));
}

/** @param {Item} item */
function draw(item) {
  const { event, end } = item;
  const { group, tone, badge, text, note } = look(item);
  const took = end ? duration(end.duration_nanos ?? 0) : event.verb && "running";
  const summary = el(
    "summary",
    "",
    clock(event.time),
    el("span", `pill ${tone}`, badge),
    el("span", "what", el("span", "text", text), note && el("span", "note", note)),
    el("span", end ? "took" : "took accent", took),
  );
  const details = el("details", "", summary);
  const raw = () => details.append(el("pre", "", JSON.stringify(end && end !== event ? [event, end] : event, null, 2)));
  details.addEventListener("toggle", raw, { once: true });
  return el("li", event.parent_call_id ? `${group} step` : group, details);
}

/**
 * Merges each call's start and end events into one item, and keeps the order.
 * @param {LogEvent[]} events
 * @returns {Item[]}
 */
function pair(events) {
  /** @param {string} kind */
  const byCall = (kind) =>
    new Map(events.filter((event) => event.kind === kind).map((event) => [event.call_id, event]));
  const [starts, ends] = [byCall("call_started"), byCall("call_ended")];
  return events
    .filter((event) => event.kind !== "call_ended" || !starts.has(event.call_id))
    .map((event) => {
      const end = event.kind.startsWith("call_") && ends.get(event.call_id);
      return end ? { event, end } : { event };
    });
}

const redraw = paced(REDRAW_MS, () => {
  const events = [...view.events.values()].sort((a, b) => b.seq - a.seq);
  for (const { seq } of events.splice(view.room)) view.events.delete(seq);
  reconcile(area("events"), pair(events).filter(isShown), ({ event, end }) => `${event.seq} ${end?.seq}`, draw);
  earlier.hidden = (events.at(-1)?.kind ?? "run_started") === "run_started";
});

/** @param {string} bound */
async function load(bound) {
  const into = view;
  /** @type {LogEvent[]} */
  const page = await get(`runs/${into.runId}/events?allowed=${wantsAllowed()}${bound}`);
  for (const event of page) into.events.set(event.seq, event);
  into.room = Math.max(into.room, into.events.size);
  redraw();
}

/** @param {string} runId */
export async function openTimeline(runId) {
  if (runId !== view.runId) area("events").replaceChildren();
  view = { runId, events: new Map(), room: KEPT_EVENTS };
  await load("");
}

/** @param {LogEvent} event */
export function addToTimeline(event) {
  if (event.run_id !== view.runId) return;
  view.events.set(event.seq, event);
  redraw();
}

show.addEventListener("change", redraw);
onPress(earlier, () => load(`&through=${[...view.events.keys()].reduce((a, b) => Math.min(a, b)) - 1}`));
