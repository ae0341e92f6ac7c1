// The chat's conversation, which is sent with each turn. The tab's session storage keeps it through a reload, until
// the tab is closed or the user logs out.

const KEY = "chat";

/** @typedef {{owner: string, messages: ChatMessage[], waiting?: Interrupt | undefined}} Saved */

/** @type {ChatMessage[]} */
export const messages = [];

/** @param {string} id */
function message(id) {
  return messages.find((it) => it.id === id) ?? messages[messages.push({ id, role: "assistant", content: "" }) - 1];
}

/** @param {string} id */
function toolCall(id) {
  return messages.flatMap((it) => it.toolCalls ?? []).findLast((call) => call.id === id);
}

/** Adds an event's content to the stored conversation, which is sent with the next turn. @param {ChatEvent} event */
export function remember(event) {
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

/** @param {Me} me @param {Interrupt | undefined} waiting The request that the chat is waiting on. */
export function save(me, waiting) {
  try {
    sessionStorage.setItem(KEY, JSON.stringify({ owner: me.name, messages, waiting }));
  } catch {
    // The storage is full. An older copy would come back as if it were the whole conversation.
    sessionStorage.removeItem(KEY);
  }
}

/** Brings back the saved messages, and returns the request that the chat was waiting on. @param {Me} me */
export function restore(me) {
  /** @type {Saved | null} */
  const saved = JSON.parse(sessionStorage.getItem(KEY) ?? "null");
  if (saved?.owner !== me.name) return undefined;
  messages.push(...saved.messages);
  return saved.waiting;
}
