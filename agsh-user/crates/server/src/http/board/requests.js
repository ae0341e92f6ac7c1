// The requests pane: runs' capability requests, with buttons to approve, refuse and revoke them.

import { post } from "./api.js";
import { confirmKill } from "./confirm.js";
import { area, el, onPress, reconcile, runLink } from "./dom.js";
import { relative } from "./format.js";

// How long clicks are blocked after buttons move. It exceeds the time that a person needs to notice and stop a click.
const SETTLE_MS = 800;
let settling = 0;
/** @type {CapabilityRequest[]} */
let listed = [];

/** @type {[string, number][]} */
const LENGTHS = [
  ["for 10 minutes", 600],
  ["for 1 minute", 60],
  ["for 1 hour", 3600],
  ["for 8 hours", 28_800],
];
/** @type {[string, number][]} */
const STANDINGS = [
  ["this once", 0],
  ["standing a day", 86_400],
  ["standing a week", 604_800],
  ["standing 30 days", 2_592_000],
];

/** @param {string} name @param {[string, number][]} choices */
function choice(name, choices) {
  const options = choices.map(([text, seconds]) => new Option(text, String(seconds)));
  return Object.assign(el("select", "", ...options), { ariaLabel: name });
}

/**
 * @param {CapabilityRequest} request
 * @param {string} action
 * @param {string} text
 * @param {string} classes
 * @param {() => object} body
 */
function button({ id }, action, text, classes, body) {
  return onPress(el("button", classes, text), () => post(`requests/${id}/${action}`, body()));
}

/** @param {CapabilityRequest} request */
function decision(request) {
  const [length, standing] = [
    choice("How long the grant lasts", LENGTHS),
    choice("How long the approval stands", STANDINGS),
  ];
  const note = Object.assign(el("input", ""), { placeholder: "Note for the agent", ariaLabel: "Note for the agent" });
  const terms = () => ({ seconds: Number(length.value), standing_seconds: Number(standing.value), note: note.value });
  return el(
    "div",
    "decision",
    length,
    standing,
    note,
    button(request, "refuse", "Refuse", "", () => ({ note: note.value })),
    button(request, "approve", "Approve", "primary", terms),
  );
}

/**
 * Returns the live runs that lose a grant if `request` is revoked. Under a standing approval, that is every run which
 * holds a grant from it.
 * @param {CapabilityRequest} request
 */
function holders(request) {
  const approval = /^standing approval (.+)/.exec(request.decided_by)?.[1] ?? request.id;
  const granted = listed.filter(({ status }) => status === "approved");
  const under = granted.filter(
    ({ id, decided_by }) => id === approval || decided_by === `standing approval ${approval}`,
  );
  return [...new Set(under.map(({ run_id }) => run_id))];
}

/** @param {CapabilityRequest} request */
async function revokeAndKill(request) {
  const runIds = holders(request);
  const question =
    runIds.length > 1
      ? `Revoke the standing approval, and kill these ${runIds.length} runs?`
      : "Revoke, and kill this run?";
  if (runIds.length > 0 && !(await confirmKill(question, runIds))) return;
  // A run that has got the grant since the question was shown loses it, and lives.
  await post(`requests/${request.id}/revoke`, { kill: runIds.length > 0, only_runs: runIds });
}

/** @param {CapabilityRequest} request */
function revocation(request) {
  return el(
    "div",
    "decision",
    button(request, "revoke", "Revoke", "", () => ({ kill: false })),
    onPress(el("button", "danger", "Revoke and kill"), () => revokeAndKill(request)),
  );
}

/** @param {CapabilityRequest} request @param {Me} me */
function draw(request, me) {
  const { run_id, user, status, reason, rights, denials, decided_by, until, standing_until } = request;
  const isPending = status === "pending";
  const run = el("code", "", run_id);
  const seesRun = me.scopes.includes("events:read") && (me.reads_all || me.uid === request.uid);
  // Revoking only removes rights, so the run's own user may do it as well as an approver.
  const decides = me.scopes.includes("requests:decide") && (me.approves || (!isPending && me.uid === request.uid));
  return el(
    "section",
    `card request ${isPending ? "pending" : "granted"}`,
    el(
      "h3",
      "",
      el("span", "", `${user}'s run `, seesRun ? runLink(run_id, "", run) : run),
      relative(request.requested),
    ),
    el("blockquote", "", reason),
    el("h4", "label", isPending ? "Would grant" : "Grants"),
    el("ul", "rights", ...rights.map((right) => el("li", "", right))),
    isPending && denials.length > 0 && el("h4", "label", "After being denied"),
    isPending &&
      el(
        "ul",
        "denials",
        ...denials.map(({ operation, target }) => el("li", "", el("b", "bad", operation), ` ${target}`)),
      ),
    status === "approved" && until && el("p", "faint", `Approved by ${decided_by}, and ends `, relative(until)),
    standing_until && el("p", "faint", "The standing approval ends ", relative(standing_until)),
    decides && (isPending ? decision(request) : revocation(request)),
    !decides && isPending && el("p", "faint", "Only an approver can decide this."),
  );
}

/** Returns the vertical position of each button in the pane. */
function places() {
  return new Map([...document.querySelectorAll("aside button")].map((it) => [it, it.getBoundingClientRect().top]));
}

/**
 * Briefly blocks clicks if any button has moved. A run can withdraw a request by ending, which could otherwise move
 * another request's button under the pointer just before a click.
 * @param {Map<Element, number>} before
 */
function holdIfShifted(before) {
  const after = places();
  if ([...before].every(([button, top]) => after.get(button) === top)) return;
  clearTimeout(settling);
  document.body.classList.add("shifting");
  settling = setTimeout(() => document.body.classList.remove("shifting"), SETTLE_MS);
}

/** @param {CapabilityRequest[]} requests @param {Me} me */
export function showRequests(requests, me) {
  const before = places();
  listed = requests;
  // Sort oldest first, so that a new request never moves an existing button.
  const sorted = requests.toSorted((a, b) => a.requested.localeCompare(b.requested));
  for (const id of ["pending", "granted"]) {
    reconcile(
      area(id),
      sorted.filter(({ status }) => (status === "pending") === (id === "pending")),
      (request) => [request.id, request.status, request.rights, request.until, request.standing_until].join(),
      (request) => draw(request, me),
    );
  }
  holdIfShifted(before);
}
