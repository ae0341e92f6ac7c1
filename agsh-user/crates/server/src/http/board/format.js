// Formats runs, times and sizes for display.

import { el } from "./dom.js";

/** @type {[string, number][]} */
const UNITS = [
  ["d", 86_400],
  ["h", 3600],
  ["m", 60],
  ["s", 1],
];

/** Formats a duration in its two largest units. @param {number} seconds */
export function span(seconds) {
  let left = Math.max(0, Math.floor(seconds));
  const counts = UNITS.map(([unit, size]) => {
    const count = Math.floor(left / size);
    left -= count * size;
    return count ? `${count}${unit}` : "";
  });
  const first = counts.findIndex(Boolean);
  return first < 0 ? "0s" : `${counts[first]} ${counts[first + 1] ?? ""}`.trim();
}

/** @param {string} from @param {string | null} to Null means the current time. */
export function secondsBetween(from, to) {
  return ((to ? Date.parse(to) : Date.now()) - Date.parse(from)) / 1000;
}

/** @param {number} nanos */
export function duration(nanos) {
  if (nanos < 1e9) return `${Math.max(1, Math.round(nanos / 1e6))} ms`;
  return nanos < 6e10 ? `${(nanos / 1e9).toFixed(1)} s` : span(nanos / 1e9);
}

/** @param {number} bytes */
export function size(bytes) {
  const [unit, scale] = bytes >= 2 ** 30 ? ["GiB", 2 ** 30] : ["MiB", 2 ** 20];
  return `${Number((bytes / scale).toFixed(1))} ${unit}`;
}

/** @param {string} time @param {string} classes @param {string} text */
function stamp(time, classes, text) {
  return Object.assign(el("time", classes, text), { dateTime: time, title: new Date(time).toLocaleString() });
}

/** @param {string} time */
export function clock(time) {
  return stamp(time, "", new Date(time).toLocaleTimeString([], { hourCycle: "h23" }));
}

/** @param {string} time */
function distance(time) {
  const seconds = secondsBetween(time, null);
  // Allow for clock skew, so that a recent event is not shown as being in the future.
  if (Math.abs(seconds) < 2) return "now";
  return seconds > 0 ? `${span(seconds).split(" ")[0]} ago` : `in ${span(-seconds)}`;
}

/** Creates an element that shows `time` relative to now. `tick` keeps it current. @param {string} time */
export function relative(time) {
  return stamp(time, "relative", distance(time));
}

export function tick() {
  for (const time of document.querySelectorAll("time")) {
    const text = time.classList.contains("relative") && distance(time.dateTime);
    if (text && text !== time.textContent) time.textContent = text;
  }
}

/** @param {Run} run */
export function title(run) {
  const quoted = run.command.map((word) => (/^[^\s"]+$/.test(word) ? word : `"${word.replaceAll('"', '\\"')}"`));
  return quoted.join(" ") || "MCP session";
}

/** @param {Run} run */
export function holder(run) {
  return run.identity ? `${run.user}/${run.identity}` : run.user;
}

/** Returns a short label for the run's state, and the CSS class that colours it. @param {Run} run */
export function standing({ state, ending }) {
  if (state !== "ended") return { text: state, tone: state === "running" ? "good live" : "warn" };
  if (ending?.reason === "exited") return { text: `exited ${ending.exit_code}`, tone: ending.exit_code ? "bad" : "" };
  const reason = ending?.reason ?? "unknown";
  if (reason === "client_gone" || reason === "unknown") return { text: "ended", tone: "" };
  return { text: reason === "wall_time" ? "out of time" : reason.replaceAll("_", " "), tone: "bad" };
}

/** The `enforcement` of a run whose manifest is not enforced. */
export const OBSERVING = "bpf-observe";
