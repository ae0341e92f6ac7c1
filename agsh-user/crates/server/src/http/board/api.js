// Talks to the broker.

// The login's second secret. Storage belongs to one origin, whereas the cookie goes to every port of the host.
const CSRF = "csrf";
// The server writes every 15 seconds, so a stream that is silent for this long is dead.
const SILENCE_MS = 45_000;

/** The server does not know who is asking. */
export class LoggedOut extends Error {}

/** A `path` with no slash in front lies beneath the API. @param {string} path @param {RequestInit} options @returns {Promise<Response>} */
async function send(path, options) {
  const headers = { "content-type": "application/json", "x-csrf-token": localStorage.getItem(CSRF) ?? "" };
  const response = await fetch(path.startsWith("/") ? path : `/api/v1/${path}`, { ...options, headers });
  if (response.ok) return response;
  /** @type {{error: string}} */
  const { error } = await response.json().catch(() => ({ error: response.statusText }));
  throw response.status === 401 ? new LoggedOut(error) : new Error(error);
}

/** @template T @param {string} path @returns {Promise<T>} */
export async function get(path) {
  return (await send(path, {})).json();
}

/** @template T @param {string} path @param {object} body @returns {Promise<T>} */
export async function post(path, body = {}) {
  return (await send(path, { method: "POST", body: JSON.stringify(body) })).json();
}

export function hasLoggedIn() {
  return localStorage.getItem(CSRF) !== null;
}

/** @param {string} token */
export async function logIn(token) {
  /** @type {{csrf: string}} */
  const { csrf } = await post("login", { token });
  localStorage.setItem(CSRF, csrf);
}

export function forgetLogin() {
  localStorage.removeItem(CSRF);
}

/**
 * Reads server-sent events until the stream ends. `EventSource` cannot send the CSRF token.
 * @param {string} path
 * @param {AbortController} control
 * @param {(name: string, data: string) => void} hear
 * @param {object} [posted]
 */
export async function follow(path, control, hear, posted) {
  const method = posted ? "POST" : "GET";
  const { body } = await send(path, { signal: control.signal, method, body: posted ? JSON.stringify(posted) : null });
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (reader) {
    const watchdog = setTimeout(() => control.abort(), SILENCE_MS);
    const { done, value } = await reader.read().finally(() => clearTimeout(watchdog));
    if (done) return;
    const frames = (rest + value).split("\n\n");
    rest = frames.pop() ?? "";
    for (const lines of frames.map((frame) => frame.split("\n"))) {
      const [name, data] = ["event: ", "data: "].map((key) => lines.find((l) => l.startsWith(key))?.slice(key.length));
      if (data) hear(name ?? "", data);
    }
  }
}
