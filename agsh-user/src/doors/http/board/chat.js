// The chat pane: an AG-UI client that keeps the conversation in this page alone.

import { follow, get, LoggedOut } from "./api.js";
import { area, complain, el, explain, fill, part, runLink } from "./dom.js";

const log = area("chat-log");
const field = part("chat-text", HTMLTextAreaElement);
/** @type {ChatMessage[]} */
let messages = [];
/** Set while a turn is under way. @type {AbortController | undefined} */
let turn;

/** Spells out what could reorder or hide text, as the server does for every other pane. @param {string} text */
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

/** @param {Interrupt} interrupt @param {Me} me */
function askPerson({ id, metadata: { request } }, me) {
  /** @param {string} text @param {string} classes @param {object} payload */
  const answer = (text, classes, payload) => {
    const button = el("button", classes, text);
    button.addEventListener("click", () => {
      choices.remove();
      void take({ resume: [{ interruptId: id, status: "resolved", payload }] }, me);
    });
    return button;
  };
  const decides = me.approves && me.scopes.includes("requests:decide");
  const choices = decides
    ? el("div", "decision", answer("Refuse", "", { approved: false }), answer("Approve", "primary", { approved: true }))
    : el("div", "", el("p", "faint", "An approver must decide this first."), answer("Go on", "", {}));
  const rights = el("ul", "rights", ...request.rights.map((right) => el("li", "", printable(right))));
  const reason = el("blockquote", "", printable(request.reason));
  add(el("li", "card request pending", reason, el("h4", "label", "Would grant, for 10 minutes"), rights, choices));
}

/** Draws one turn's events, and keeps its messages for the next. @param {Me} me */
function listener(me) {
  let [text, call] = [el("li", ""), el("details", "")];
  /** @param {string} id */
  const message = (id) =>
    messages.find((it) => it.id === id) ?? messages[messages.push({ id, role: "assistant", content: "" }) - 1];
  /** @param {string} _ @param {string} data */
  return (_, data) => {
    /** @type {ChatEvent} */
    const event = JSON.parse(data);
    const { messageId = "", toolCallId = "", delta = "" } = event;
    const made = messages.at(-1)?.toolCalls?.at(-1);
    if (event.type === "CUSTOM" && event.value) {
      fill(area("chat-run"), runLink(event.value.run_id, "", el("code", "", event.value.run_id)));
    } else if (event.type === "TEXT_MESSAGE_START") {
      text = add(el("li", "said"));
    } else if (event.type === "TEXT_MESSAGE_CONTENT") {
      const said = message(messageId);
      if (said) said.content += delta;
      add(text).append(printable(delta));
    } else if (event.type === "TOOL_CALL_START") {
      const [parent, name] = [message(event.parentMessageId ?? ""), event.toolCallName ?? ""];
      if (parent) parent.toolCalls = [{ id: toolCallId, type: "function", function: { name, arguments: "" } }];
      call = el("details", "", el("summary", "", el("b", "", printable(name))));
      add(el("li", "called", call));
    } else if (event.type === "TOOL_CALL_ARGS" && made) {
      made.function.arguments += delta;
      call.firstElementChild?.append(` ${printable(delta)}`);
    } else if (event.type === "TOOL_CALL_RESULT") {
      messages.push({ id: messageId, role: "tool", toolCallId, content: event.content ?? "" });
      call.classList.toggle("bad", Boolean(event.metadata?.is_error));
      call.append(el("pre", "", printable(event.content ?? "")));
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

/** @param {object} input @param {Me} me */
async function take(input, me) {
  const own = new AbortController();
  turn?.abort();
  setTurn(own);
  try {
    await follow("/chat/stream", own, listener(me), input);
  } catch (error) {
    if (error instanceof LoggedOut) complain(error);
    else if (!own.signal.aborted) add(el("li", "bad", explain(error)));
  }
  if (turn === own) setTurn(undefined);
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
    messages = [];
    for (const id of ["chat-log", "chat-run"]) fill(area(id));
  });
}
