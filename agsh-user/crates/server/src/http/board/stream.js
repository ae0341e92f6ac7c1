// The live updates. All tabs share one stream, because a browser opens only six connections to a server, and a stream
// for each tab would leave none for a click on Kill.

import { follow, LoggedOut } from "./api.js";
import { explain, sleep } from "./dom.js";

const NAME = "agsh-stream";
const RECONNECT_MS = 1000;
// The broker sends a keepalive every two seconds.
const SILENCE_MS = 6000;

/**
 * Besides the server's frames, `name` can be "down" with the reason as its data, "out" if the login has ended, or
 * "hello" from a new tab.
 * @typedef {{name: string, data: string}} Frame
 */

/**
 * Passes every frame to `hear`. The tab that holds the lock reads the stream, and broadcasts it to the others.
 * @param {(frame: Frame) => void} hear
 */
export function subscribe(hear) {
  const channel = new BroadcastChannel(NAME);
  /** The last "ready" or "down", if this tab reads the stream. @type {Frame | undefined} */
  let state;
  /** @param {string} name @param {string} data */
  const share = (name, data) => {
    if (!name) return;
    if (name === "ready" || name === "down") state = { name, data };
    channel.postMessage({ name, data });
    hear({ name, data });
  };
  channel.addEventListener("message", (/** @type {MessageEvent<Frame>} */ { data: frame }) => {
    if (frame.name !== "hello") hear(frame);
    else if (state) channel.postMessage(state);
  });
  channel.postMessage({ name: "hello", data: "" });
  void navigator.locks.request(NAME, async () => {
    for (;;) {
      try {
        await follow("stream", new AbortController(), share, { silenceMs: SILENCE_MS });
        share("down", "reconnecting");
      } catch (error) {
        if (error instanceof LoggedOut) return share("out", "");
        share("down", explain(error));
      }
      await sleep(RECONNECT_MS);
    }
  });
}
