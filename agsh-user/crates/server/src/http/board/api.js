// The client for the broker's HTTP API.

// The localStorage key of the CSRF token. Unlike the cookie, which goes to every port, storage is private to an origin.
const CSRF = "csrf";
// A chat's stream gets a keepalive every 15 seconds, so one that is idle for this long is dead.
const SILENCE_MS = 45_000;
// Killing a run takes up to 30 seconds, and nothing else takes as long.
const ANSWER_MS = 40_000;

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
  return (await send(path, { signal: AbortSignal.timeout(ANSWER_MS) })).json();
}

/** @template T @param {string} path @param {object} body @returns {Promise<T>} */
export async function post(path, body = {}) {
  const signal = AbortSignal.timeout(ANSWER_MS);
  return (await send(path, { method: "POST", body: JSON.stringify(body), signal })).json();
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
 * @param {(name: string, data: string) => void} hear Gets two empty strings for a keepalive.
 * @param {{posted?: object, silenceMs?: number}} options
 */
export async function follow(path, control, hear, { posted, silenceMs = SILENCE_MS }) {
  const method = posted ? "POST" : "GET";
  /** @template T @param {Promise<T>} step */
  const watched = (step) => {
    const watchdog = setTimeout(() => control.abort(new DOMException("", "TimeoutError")), silenceMs);
    return step.finally(() => clearTimeout(watchdog));
  };
  const options = { signal: control.signal, method, body: posted ? JSON.stringify(posted) : null };
  const { body } = await (posted ? send(path, options) : watched(send(path, options)));
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (reader) {
    const { done, value } = await watched(reader.read());
    if (done) return;
    const frames = (rest + value).split("\n\n");
    rest = frames.pop() ?? "";
    for (const lines of frames.map((frame) => frame.split("\n"))) {
      const [name, data] = ["event: ", "data: "].map((key) => lines.find((l) => l.startsWith(key))?.slice(key.length));
      hear(name ?? "", data ?? "");
    }
  }
}
