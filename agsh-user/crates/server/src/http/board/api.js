// The client for the broker's HTTP API.

// The localStorage key of the CSRF token. Unlike the cookie, which goes to every port, storage is private to an origin.
const CSRF = "csrf";
// The server sends a keepalive every 15 seconds, so a stream that is idle for this long is dead.
const SILENCE_MS = 45_000;

/** Thrown when the server rejects a request as unauthenticated. */
export class LoggedOut extends Error {}

/**
 * Sends a request. A `path` without a leading slash is relative to /api/v1/.
 * @param {string} path
 * @param {RequestInit} options
 * @returns {Promise<Response>}
 */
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
 * Reads server-sent events until the stream ends. It uses `fetch` because `EventSource` cannot send the CSRF token.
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
