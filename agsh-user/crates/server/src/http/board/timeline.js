// The Timeline tab, which lists one run's events, newest first.

import { get } from "./api.js";
import { area, el, onPress, paced, part, reconcile } from "./dom.js";
import { clock, duration, OBSERVING } from "./format.js";

// A run can log thousands of events a second. Older ones beyond this limit are dropped. "Earlier events" reloads them.
const KEPT_EVENTS = 1000;
const REDRAW_MS = 100;
const SEARCH_MS = 300;
// A page with fewer events and bytes than these is the last.
const PAGE_EVENTS = 200;
const PAGE_BYTES = 1 << 20;

/**
 * An event, and the matching `call_ended` event if it belongs to a finished call.
 * @typedef {{event: LogEvent, end?: LogEvent}} Item
 */
/** @typedef {{group: string, tone: string, badge: string, text: string, note?: string | undefined}} Look */

const show = part("show", HTMLSelectElement);
const earlier = part("earlier", HTMLButtonElement);
const search = part("event-search", HTMLInputElement);
let view = newView("");

/** `hasEarlier` is whether the log may have events before those in `events`. @param {string} runId */
function newView(runId) {
  const events = /** @type {Map<number, LogEvent>} */ (new Map());
  return { runId, events, room: KEPT_EVENTS, hasEarlier: false, isObserving: false };
}

function wantsAllowed() {
  return show.value === "everything";
}

/** Whether the stream lacks events that belong here, or has others. The newest page is then fetched again and again. */
function isPolled() {
  return wantsAllowed() || view.isObserving || Boolean(search.value.trim());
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
  if (event.would_deny) {
    const { operation, target, rule } = event.would_deny;
    return { group: "denial", tone: "warn", badge: `would deny ${operation}`, text: target, note: rule };
  }
  if (verb === "report" && !end?.error) {
    const badge = event.arguments?.includes('"kind":"decision"') ? "decision" : "report";
    return { group: "report", tone: "accent", badge, text: target };
  }
  if (verb) {
    const note = end?.error || end?.failure;
    return { group: "verb", tone: note ? "warn" : "", badge: verb, text: event.subject ?? target, note };
  }
  if (kind === "kernel_allowed") {
    const note = [event.process?.name, event.call_id ? `call ${event.call_id}` : ""].filter(Boolean).join(" · ");
    return { group: "detail", tone: "good", badge: `allowed ${event.operation}`, text: target, note };
  }
  const tone = /limit|lost|killed|paused|refused|tightened|thrown|(request|server)_changed/.test(kind) ? "warn" : "";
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
    el("span", "what", el("span", "text", text), note && el("span", group === "verb" ? "note warn" : "note", note)),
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
  view.hasEarlier ||= events.length > view.room;
  for (const { seq } of events.splice(view.room)) view.events.delete(seq);
  reconcile(area("events"), pair(events).filter(isShown), ({ event, end }) => `${event.seq} ${end?.seq}`, draw);
  earlier.hidden = !view.hasEarlier || events.at(-1)?.kind === "run_started";
});

/** Adds a page of the events up to `through`, or else of the newest. @param {number} [through] */
async function load(through) {
  const into = view;
  const query = new URLSearchParams({ allowed: String(wantsAllowed()), search: search.value });
  if (["verb", "report", "denial"].includes(show.value)) query.set("show", show.value);
  if (through !== undefined) query.set("through", String(through));
  /** @type {LogEvent[]} */
  const page = await get(`runs/${into.runId}/events?${query}`);
  into.isObserving ||= page.some((event) => event.enforcement === OBSERVING);
  const isFull = page.length >= PAGE_EVENTS || JSON.stringify(page).length >= PAGE_BYTES / 2;
  // A new page that does not reach back to the known events would leave a gap after them.
  const startsAnew = through === undefined && isPolled() && !page.some(({ seq }) => into.events.has(seq));
  if (startsAnew) into.events.clear();
  if (through !== undefined || into.events.size === 0 || isFull) into.hasEarlier = isFull;
  for (const event of page) into.events.set(event.seq, event);
  if (through !== undefined) into.room = Math.max(into.room, into.events.size);
  redraw();
}

/** @param {string} runId */
export async function openTimeline(runId) {
  if (runId !== view.runId) area("events").replaceChildren();
  view = { ...newView(runId), isObserving: runId === view.runId && view.isObserving };
  await load();
}

/** Fetches the newest events of a live run, if the stream does not bring them. */
export const pollTimeline = paced(1000, async () => {
  if (view.runId && isPolled()) await load();
});

/** @param {LogEvent} event */
export function addToTimeline(event) {
  if (event.run_id !== view.runId) return;
  if (isPolled()) return pollTimeline();
  if (show.value !== "main" && !event.verb && !isShown({ event })) return;
  view.events.set(event.seq, event);
  redraw();
}

const searchAgain = paced(SEARCH_MS, () => (view.runId ? openTimeline(view.runId) : undefined));
show.addEventListener("change", searchAgain);
search.addEventListener("input", searchAgain);
onPress(earlier, () => load([...view.events.keys()].reduce((a, b) => Math.min(a, b)) - 1));
