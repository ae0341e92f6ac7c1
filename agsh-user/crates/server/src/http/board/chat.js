// The chat pane: an AG-UI client.

import { follow, get, hasLoggedIn, LoggedOut } from "./api.js";
import { messages, remember, restore, save } from "./conversation.js";
import { area, complain, el, explain, fill, paced, part, runLink } from "./dom.js";
import { markdown } from "./markdown.js";

const RELOAD_MS = 400;
const REDRAW_MS = 50;
// The log follows new text only while it is scrolled to within this distance of its end.
const NEAR_END_PX = 24;
const log = area("chat-log");
const field = part("chat-text", HTMLTextAreaElement);
/** Aborts the turn in progress, if there is one. @type {AbortController | undefined} */
let turn;
/**
 * The capability request that the chat is waiting on, and whether this user may read its status.
 * @type {{interrupt: Interrupt, isVisible: boolean, show: (now: CapabilityRequest | undefined) => void} | undefined}
 */
let waiting;
/**
 * The elements of calls that have no result yet. A call that is waiting on a request gets its result in a later turn.
 * @type {Map<string, HTMLElement>}
 */
const drawnCalls = new Map();

/**
 * Escapes characters that could reorder or hide text. The server does this for every other pane.
 * @param {string} text
 */
function printable(text) {
  const hidden = /[^\P{Cc}\n\t]|[\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/gu;
  return text.replace(hidden, (c) => `\\u{${c.charCodeAt(0).toString(16)}}`);
}

/** Changes the log, and keeps its end in view unless the user has scrolled away. @param {() => void} change */
function update(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_END_PX;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

/** @template {HTMLElement} T @param {T} item @returns {T} */
function add(item) {
  update(() => log.append(item));
  return item;
}

/** Adds an answer, and returns a function that appends text to it. */
function addAnswer() {
  const item = add(el("li", "said"));
  let text = "";
  const redraw = paced(REDRAW_MS, () => update(() => fill(item, ...markdown(printable(text)))));
  /** @param {string} more */
  return (more) => {
    text += more;
    redraw();
  };
}

/** @param {string} id @param {string} name */
function addCall(id, name) {
  const drawn = el("details", "", el("summary", "", el("b", "", printable(name))));
  drawnCalls.set(id, drawn);
  add(el("li", "called", drawn));
  return drawn;
}

/** @param {string} id @param {string} content @param {boolean} isError */
function addResult(id, content, isError) {
  drawnCalls.get(id)?.classList.toggle("bad", isError);
  drawnCalls.get(id)?.append(el("pre", "", printable(content)));
  drawnCalls.delete(id);
}

/** Draws the messages that were saved before a reload. */
function drawSaved() {
  for (const { role, content, toolCalls = [], toolCallId = "" } of messages) {
    if (role === "user") add(el("li", "said own", content));
    else if (role === "tool") addResult(toolCallId, content, false);
    else if (content) addAnswer()(content);
    for (const call of toolCalls)
      addCall(call.id, call.function.name).firstElementChild?.append(` ${printable(call.function.arguments)}`);
  }
}

/** Refreshes the buttons of the pending request, which someone may have decided elsewhere. */
export const reloadChatRequest = paced(RELOAD_MS, async () => {
  const asked = waiting;
  if (!asked?.isVisible) return;
  /** @type {CapabilityRequest[]} */
  const open = await get("requests");
  if (waiting === asked) asked.show(open.find(({ id }) => id === asked.interrupt.id));
});

/** @param {Interrupt} interrupt @param {Me} me */
function askPerson(interrupt, me) {
  const [id, request] = [interrupt.id, interrupt.metadata.request];
  const choices = el("div", "");
  /** @param {string} text @param {string} classes @param {object} payload */
  const answer = (text, classes, payload) => {
    const button = el("button", classes, text);
    button.addEventListener("click", async () => {
      [choices.hidden, waiting] = [true, undefined];
      if (await take({ resume: [{ interruptId: id, status: "resolved", payload }] }, me)) return choices.remove();
      // The server did not accept the turn, so the run may still be waiting. Show the buttons again.
      [choices.hidden, waiting] = [false, asked];
      reloadChatRequest();
    });
    return button;
  };
  let shown = "";
  /** @param {CapabilityRequest | undefined} now Undefined once the request is neither pending nor in force. */
  const show = (now) => {
    const status = now?.status ?? "closed";
    if (status === shown) return;
    shown = status;
    /** @param {string} text @param {HTMLElement[]} buttons */
    const offer = (text, ...buttons) =>
      fill(choices, Boolean(text) && el("p", "faint", text), el("div", "decision", ...buttons));
    if (status === "approved") {
      const revoke = answer("Revoke", "", { approved: false });
      offer(`Approved by ${printable(now?.decided_by ?? "")}.`, revoke, answer("Go on", "primary", {}));
    } else if (status !== "pending") {
      offer("This was refused, or its grant has ended.", answer("Go on", "", { approved: false }));
    } else if (me.approves && me.scopes.includes("requests:decide")) {
      offer("", answer("Refuse", "", { approved: false }), answer("Approve", "primary", { approved: true }));
    } else {
      offer("An approver must decide this first.", answer("Go on", "", {}));
    }
  };
  const asked = { interrupt, show, isVisible: me.scopes.includes("requests:read") };
  waiting = asked;
  show(request);
  reloadChatRequest();
  const rights = el("ul", "rights", ...request.rights.map((right) => el("li", "", printable(right))));
  const reason = el("blockquote", "", printable(request.reason));
  add(el("li", "card request pending", reason, el("h4", "label", "Would grant, for 10 minutes"), rights, choices));
}

/** Returns a function that renders the events of one turn. @param {Me} me */
function listener(me) {
  /** @type {((more: string) => void) | undefined} */
  let say;
  /** @param {ChatEvent} event */
  return (event) => {
    const { toolCallId = "", delta = "" } = event;
    const call = drawnCalls.get(toolCallId);
    if (event.name === "agsh.run" && event.value?.run_id) {
      fill(area("chat-run"), runLink(event.value.run_id, "", el("code", "", event.value.run_id)));
    } else if (event.name === "agsh.shortened") {
      add(el("li", "faint", `Note: ${printable(event.value?.message ?? "")}.`));
    } else if (event.type === "TEXT_MESSAGE_START") {
      say = addAnswer();
    } else if (event.type === "TEXT_MESSAGE_CONTENT") {
      say?.(delta);
    } else if (event.type === "TOOL_CALL_START") {
      addCall(toolCallId, event.toolCallName ?? "");
    } else if (event.type === "TOOL_CALL_ARGS") {
      call?.firstElementChild?.append(` ${printable(delta)}`);
    } else if (event.type === "TOOL_CALL_RESULT") {
      addResult(toolCallId, event.content ?? "", Boolean(event.metadata?.is_error));
    } else if (event.type === "RUN_ERROR") {
      add(el("li", "bad", printable(event.message ?? "")));
    }
    for (const interrupt of event.outcome?.interrupts ?? []) askPerson(interrupt, me);
  };
}

/** @param {AbortController | undefined} now */
function setTurn(now) {
  turn = now;
  // Send stays where it is, so that the second half of a double click does not land on Stop.
  part("chat-send", HTMLButtonElement).disabled = Boolean(now);
  area("chat-stop").hidden = !now;
}

/** Runs one turn, and returns whether the server accepted it. @param {object} input @param {Me} me */
async function take(input, me) {
  const own = new AbortController();
  turn?.abort();
  setTurn(own);
  const draw = listener(me);
  let wasTaken = false;
  /** @param {string} _ @param {string} data */
  const hear = (_, data) => {
    if (!data) return;
    /** @type {ChatEvent} */
    const event = JSON.parse(data);
    wasTaken = true;
    remember(event);
    draw(event);
  };
  try {
    await follow("/chat/stream", own, hear, { posted: input });
  } catch (error) {
    if (error instanceof LoggedOut) complain(error);
    else if (own.signal.reason?.name !== "AbortError") add(el("li", "bad", explain(error)));
  }
  if (turn === own) setTurn(undefined);
  return wasTaken;
}

async function showTerms() {
  try {
    /** @type {{identity: string, workspace: string}} */
    const { identity, workspace } = await get("chat");
    fill(area("chat-terms"), "Works as ", el("b", "", identity), " in ", el("code", "", workspace));
  } catch (error) {
    fill(area("chat-terms"), explain(error));
  }
}

/** @param {Me} me */
export function offerChat(me) {
  const [pane, toggle, form] = [area("chat"), area("chat-open"), part("chat-form", HTMLFormElement)];
  toggle.hidden = !me.scopes.includes("chat");
  const flip = () => {
    pane.hidden = !pane.hidden;
    toggle.ariaExpanded = String(!pane.hidden);
    if (!pane.hidden) void showTerms();
    field.focus();
  };
  toggle.addEventListener("click", flip);
  const interrupt = toggle.hidden ? undefined : restore(me);
  if (messages.length > 0) flip();
  drawSaved();
  if (interrupt) askPerson(interrupt, me);
  addEventListener("pagehide", () => hasLoggedIn() && save(me, waiting?.interrupt));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (turn || !field.value.trim()) return;
    messages.push({ id: `user-${messages.length}`, role: "user", content: field.value });
    add(el("li", "said own", field.value));
    log.scrollTop = log.scrollHeight;
    field.value = "";
    void take({ messages }, me);
  });
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  area("chat-stop").addEventListener("click", () => turn?.abort());
  area("chat-new").addEventListener("click", () => {
    turn?.abort();
    messages.length = 0;
    waiting = undefined;
    drawnCalls.clear();
    for (const id of ["chat-log", "chat-run"]) fill(area(id));
  });
}
