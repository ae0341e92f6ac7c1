// The entry point: handles login, and updates the panes from the event stream.

import { follow, forgetLogin, get, hasLoggedIn, LoggedOut, logIn, post } from "./api.js";
import { offerChat, reloadChatRequest } from "./chat.js";
import { offerRuns } from "./compare.js";
import { area, complain, el, explain, fill, leave, onPress, paced, part, sleep } from "./dom.js";
import { tick } from "./format.js";
import { showRequests } from "./requests.js";
import { loadRun, showBudget, turnTo } from "./run.js";
import { addToTimeline, openTimeline, wantsAllowed } from "./timeline.js";
import { showTree } from "./tree.js";

// The minimum interval between a pane's requests to the broker, however many events arrive.
const RELOAD_MS = 400;
const RECONNECT_MS = 1000;

/** Returns the run id in the URL's fragment, or an empty string. */
function named() {
  return /^#([0-9a-f]{12})$/.exec(location.hash)?.[1] ?? "";
}

/** @param {string} text @param {string} tone */
function showConnection(text, tone) {
  Object.assign(area("connection"), { textContent: text, className: `status ${tone}` });
}

/** @param {Me} me */
async function open(me) {
  const [seesRuns, seesEvents, seesRequests] = ["runs", "events", "requests"].map((s) =>
    me.scopes.includes(`${s}:read`),
  );
  const selected = () => (seesRuns && seesEvents ? named() : "");
  let [runs, asking] = [/** @type {Run[]} */ ([]), /** @type {Set<string>} */ (new Set())];
  const drawTree = () => {
    showTree(runs, selected(), asking);
    offerRuns(runs, selected());
  };
  const reloadRun = paced(RELOAD_MS, () => loadRun(selected, me));
  const select = () => {
    turnTo(selected());
    drawTree();
    reloadRun();
    // Ignore errors here, because `reloadRun` already reports a run that cannot be read.
    if (selected()) openTimeline(selected()).catch(() => undefined);
  };
  const reloadRuns = paced(RELOAD_MS, async () => {
    if (seesRuns) runs = await get("runs");
    const first = runs.findLast((run) => run.state !== "ended" && !run.parent_run_id) ?? runs.at(-1);
    if (first && !named()) location.replace(`#${first.run_id}`);
    drawTree();
  });
  const reloadRequests = paced(RELOAD_MS, async () => {
    /** @type {CapabilityRequest[]} */
    const requests = seesRequests ? await get("requests") : [];
    const pending = requests.filter(({ status }) => status === "pending");
    asking = new Set(pending.map((request) => request.run_id));
    document.title = pending.length ? `(${pending.length}) agsh` : "agsh";
    showRequests(requests, me);
    reloadChatRequest();
    drawTree();
  });

  /** @param {string} name @param {string} data */
  const hear = (name, data) => {
    if (name === "ready") {
      showConnection("live", "good live");
      for (const reload of [reloadRuns, reloadRequests, select]) reload();
    } else if (name === "requests") {
      reloadRequests();
    } else if (name === "event") {
      /** @type {LogEvent} */
      const event = JSON.parse(data);
      addToTimeline(event);
      if (event.kind.startsWith("run_")) reloadRuns();
      // Reload for events of any run, because a child spends the selected run's budget.
      if (/^run_|^call_started$|^model_call$/.test(event.kind)) reloadRun();
    }
  };

  const roles = [me.approves && "approver", me.reads_all && "auditor"];
  fill(area("me"), me.name, ...roles.map((role) => role && el("span", "pill", role)));
  if (!seesRuns || !seesEvents)
    fill(area("no-run"), "To show a run, a token needs the scopes runs:read and events:read.");
  area("board").hidden = false;
  offerChat(me);
  area("search").addEventListener("input", drawTree);
  addEventListener("hashchange", select);
  setInterval(() => [tick(), showBudget()], 1000);
  if (!seesEvents && !seesRequests) return reloadRuns();

  let [control, allowed] = [new AbortController(), wantsAllowed()];
  area("show").addEventListener("change", () => allowed !== wantsAllowed() && control.abort());
  for (;;) {
    [control, allowed] = [new AbortController(), wantsAllowed()];
    try {
      await follow(`stream?allowed=${allowed}`, control, hear);
    } catch (error) {
      if (error instanceof LoggedOut) return leave();
      area("connection").title = explain(error);
    }
    if (control.signal.aborted) continue;
    showConnection("reconnecting", "warn");
    await sleep(RECONNECT_MS);
  }
}

/** @param {unknown} error */
function showLogin(error) {
  fill(area("login-error"), error !== undefined && explain(error));
  area("login").hidden = false;
  area("token").focus();
}

async function enter() {
  /** @type {Me} */
  const me = await get("me");
  area("login").hidden = true;
  open(me).catch(complain);
}

/** @param {string | null} theme */
function setTheme(theme) {
  document.documentElement.style.colorScheme = theme ?? "";
}

area("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const field = part("token", HTMLInputElement);
  logIn(field.value).then(enter).catch(showLogin);
  field.value = "";
});
onPress(part("logout", HTMLButtonElement), () => post("logout").then(leave));
area("theme").addEventListener("click", () => {
  // Toggle between the system's theme, which is not stored, and its opposite.
  if (localStorage.getItem("theme")) localStorage.removeItem("theme");
  else localStorage.setItem("theme", matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark");
  setTheme(localStorage.getItem("theme"));
});

setTheme(localStorage.getItem("theme"));
if (hasLoggedIn()) {
  enter().catch((error) => {
    if (error instanceof LoggedOut) forgetLogin();
    showLogin(error instanceof LoggedOut ? undefined : error);
  });
} else {
  showLogin(undefined);
}
