// The chat pane: an AG-UI client. The conversation is stored only in this page's memory.

import { follow, get, LoggedOut } from "./api.js";
import { area, complain, el, explain, fill, paced, part, runLink } from "./dom.js";

const RELOAD_MS = 400;
const log = area("chat-log");
const field = part("chat-text", HTMLTextAreaElement);
/** @type {ChatMessage[]} */
let messages = [];
/** Aborts the turn in progress, if there is one. @type {AbortController | undefined} */
let turn;
/**
 * The capability request that the chat is waiting on, and whether this user may read its status.
 * @type {{id: string, isVisible: boolean, show: (now: CapabilityRequest | undefined) => void} | undefined}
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

/** @template {HTMLElement} T @param {T} item @returns {T} */
function add(item) {
  log.append(item);
  log.scrollTop = log.scrollHeight;
  return item;
}

/** Refreshes the buttons of the pending request, which someone may have decided elsewhere. */
export const reloadChatRequest = paced(RELOAD_MS, async () => {
  const asked = waiting;
  if (!asked?.isVisible) return;
  /** @type {CapabilityRequest[]} */
  const open = await get("requests");
  if (waiting === asked) asked.show(open.find(({ id }) => id === asked.id));
});

/** @param {Interrupt} interrupt @param {Me} me */
function askPerson({ id, metadata: { request } }, me) {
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
  const asked = { id, show, isVisible: me.scopes.includes("requests:read") };
  waiting = asked;
  show(request);
  reloadChatRequest();
  const rights = el("ul", "rights", ...request.rights.map((right) => el("li", "", printable(right))));
  const reason = el("blockquote", "", printable(request.reason));
  add(el("li", "card request pending", reason, el("h4", "label", "Would grant, for 10 minutes"), rights, choices));
}

/** @param {string} id */
function message(id) {
  return messages.find((it) => it.id === id) ?? messages[messages.push({ id, role: "assistant", content: "" }) - 1];
}

/** @param {string} id */
function toolCall(id) {
  return messages.flatMap((it) => it.toolCalls ?? []).findLast((call) => call.id === id);
}

/** Adds an event's content to the stored conversation, which is sent with the next turn. @param {ChatEvent} event */
function remember(event) {
  const { type, messageId = "", toolCallId = "", entityId = "", delta = "" } = event;
  if (type === "TEXT_MESSAGE_CONTENT") {
    const said = message(messageId);
    if (said) said.content += delta;
  } else if (type === "TOOL_CALL_START") {
    const [parent, called] = [message(event.parentMessageId ?? ""), { name: event.toolCallName ?? "", arguments: "" }];
    if (parent)
      parent.toolCalls = [...(parent.toolCalls ?? []), { id: toolCallId, type: "function", function: called }];
  } else if (type === "TOOL_CALL_ARGS") {
    const made = toolCall(toolCallId);
    if (made) made.function.arguments += delta;
  } else if (type === "TOOL_CALL_RESULT") {
    messages.push({ id: messageId, role: "tool", toolCallId, content: event.content ?? "" });
  } else if (type === "REASONING_ENCRYPTED_VALUE") {
    const owner = event.subtype === "tool-call" ? toolCall(entityId) : message(entityId);
    if (owner) owner.encryptedValue = event.encryptedValue ?? "";
  }
}

/** Returns a function that renders the events of one turn. @param {Me} me */
function listener(me) {
  let text = el("li", "");
  /** @param {ChatEvent} event */
  return (event) => {
    const { toolCallId = "", delta = "" } = event;
    const call = drawnCalls.get(toolCallId);
    if (event.name === "agsh.run" && event.value?.run_id) {
      fill(area("chat-run"), runLink(event.value.run_id, "", el("code", "", event.value.run_id)));
    } else if (event.name === "agsh.shortened") {
      add(el("li", "faint", `Note: ${printable(event.value?.message ?? "")}.`));
    } else if (event.type === "TEXT_MESSAGE_START") {
      text = add(el("li", "said"));
    } else if (event.type === "TEXT_MESSAGE_CONTENT") {
      add(text).append(printable(delta));
    } else if (event.type === "TOOL_CALL_START") {
      const drawn = el("details", "", el("summary", "", el("b", "", printable(event.toolCallName ?? ""))));
      drawnCalls.set(toolCallId, drawn);
      add(el("li", "called", drawn));
    } else if (event.type === "TOOL_CALL_ARGS") {
      call?.firstElementChild?.append(` ${printable(delta)}`);
    } else if (event.type === "TOOL_CALL_RESULT") {
      call?.classList.toggle("bad", Boolean(event.metadata?.is_error));
      call?.append(el("pre", "", printable(event.content ?? "")));
      drawnCalls.delete(toolCallId);
    } else if (event.type === "RUN_ERROR") {
      add(el("li", "bad", printable(event.message ?? "")));
    }
    for (const interrupt of event.outcome?.interrupts ?? []) askPerson(interrupt, me);
  };
}

/** @param {AbortController | undefined} now */
function setTurn(now) {
  turn = now;
  [area("chat-send").hidden, area("chat-stop").hidden] = [Boolean(now), !now];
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
    /** @type {ChatEvent} */
    const event = JSON.parse(data);
    wasTaken = true;
    remember(event);
    draw(event);
  };
  try {
    await follow("/chat/stream", own, hear, input);
  } catch (error) {
    if (error instanceof LoggedOut) complain(error);
    else if (!own.signal.aborted) add(el("li", "bad", explain(error)));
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
  toggle.addEventListener("click", () => {
    pane.hidden = !pane.hidden;
    toggle.ariaExpanded = String(!pane.hidden);
    if (!pane.hidden) void showTerms();
    field.focus();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (turn || !field.value.trim()) return;
    messages.push({ id: `user-${messages.length}`, role: "user", content: field.value });
    add(el("li", "said own", field.value));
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
    [messages, waiting] = [[], undefined];
    drawnCalls.clear();
    for (const id of ["chat-log", "chat-run"]) fill(area(id));
  });
}
