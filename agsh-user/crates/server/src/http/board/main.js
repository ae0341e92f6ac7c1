// The entry point: handles login, and updates the panes from the event stream.

import { forgetLogin, get, hasLoggedIn, LoggedOut, logIn, post } from "./api.js";
import { openChanges, reloadChanges } from "./changes.js";
import { offerChat, reloadChatRequest } from "./chat.js";
import { offerRuns } from "./compare.js";
import { area, complain, el, explain, fill, leave, onPress, paced, part } from "./dom.js";
import { tick } from "./format.js";
import { showRequests } from "./requests.js";
import { isRunning, loadRun, showBudget, turnTo } from "./run.js";
import { subscribe } from "./stream.js";
import { addToTimeline, openTimeline, pollTimeline } from "./timeline.js";
import { showTree } from "./tree.js";

// The minimum interval between a pane's requests to the broker, however many events arrive.
const RELOAD_MS = 400;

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
    openChanges(selected());
    // Ignore errors here, because `reloadRun` already reports a run that cannot be read.
    if (selected()) openTimeline(selected()).catch(() => undefined);
  };
  const reloadRuns = paced(RELOAD_MS, async () => {
    if (seesRuns) runs = await get(`runs?${new URLSearchParams({ search: part("search", HTMLInputElement).value })}`);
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

  let isLive = false;
  /** @param {import("./stream.js").Frame} frame */
  const hear = ({ name, data }) => {
    if (name === "ready") {
      showConnection("live", "good live");
      // Each new tab has the state announced again, and that is no news to the others.
      if (!isLive) for (const reload of [reloadRuns, reloadRequests, select]) reload();
      isLive = true;
    } else if (name === "down") {
      showConnection(data, "warn");
      isLive = false;
    } else if (name === "out") {
      leave();
    } else if (name === "requests") {
      reloadRequests();
    } else if (name === "event") {
      /** @type {LogEvent} */
      const event = JSON.parse(data);
      addToTimeline(event);
      if (event.kind.startsWith("run_")) reloadRuns();
      if (event.run_id === selected() && /^(call|run)_ended$/.test(event.kind)) reloadChanges();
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
  area("search").addEventListener("input", reloadRuns);
  addEventListener("hashchange", select);
  area("tab-changes").closest("label")?.toggleAttribute("hidden", !me.scopes.includes("changes:read"));
  setInterval(() => {
    tick();
    showBudget();
    // The stream has no event for what a live run's own programs change.
    if (!isLive || document.hidden || !isRunning()) return;
    pollTimeline();
    reloadChanges();
  }, 1000);
  if (seesEvents || seesRequests) subscribe(hear);
  else reloadRuns();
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
// `agsh board` prints a link with a token, which is taken out of the address bar and the tab's history at once.
const linked = /^#token=(.+)/.exec(location.hash)?.[1];
addEventListener("hashchange", () => location.hash.startsWith("#token=") && location.reload());
// A login in another tab replaces this one's too.
addEventListener("storage", ({ key }) => key === "csrf" && location.reload());
if (linked) {
  history.replaceState(null, "", "/");
  logIn(linked).then(enter).catch(showLogin);
} else if (hasLoggedIn()) {
  enter().catch((error) => {
    if (error instanceof LoggedOut) forgetLogin();
    showLogin(error instanceof LoggedOut ? undefined : error);
  });
} else {
  showLogin(undefined);
}
