// The Manifest tab, which shows a run's sealed manifest.

import { area, el, fill } from "./dom.js";
import { size, span } from "./format.js";

/** The manifest key and the formatter of each limit. @type {Record<string, [string, (n: number) => string]>} */
const LIMITS = {
  memory_bytes: ["limits.memory", size],
  processes: ["limits.processes", String],
  millicpus: ["limits.cpus", (thousandths) => String(thousandths / 1000)],
  wall_time_seconds: ["limits.wall_time", span],
  call_timeout_seconds: ["limits.call_timeout", span],
  call_memory_bytes: ["limits.call_memory", size],
  call_cpu_time_seconds: ["limits.call_cpu_time", span],
  calls: ["budget.calls", String],
  tokens: ["budget.tokens", String],
  children: ["budget.children", String],
};

/** @typedef {[key: string, values: string[]]} Entry */

/** @param {RuleList[]} lists @returns {Entry[]} */
function entries(lists) {
  return lists.map(({ list, rules, except }) => [list, [...rules, ...except.map((rule) => `!${rule}`)]]);
}

/** @param {Table} table @returns {Entry[]} */
function keys(table) {
  /** @param {unknown} value */
  const show = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  return Object.entries(table).map(([key, value]) => [key, [value].flat().map(show)]);
}

/** @param {string} heading @param {Entry[]} all @param {boolean} open */
function section(heading, all, open = true) {
  const rows = all.filter(([, values]) => values.length);
  const cells = rows.flatMap(([key, values]) => [
    el("dt", "", key),
    el("dd", "", ...values.map((value) => el("code", "", value))),
  ]);
  return (
    rows.length > 0 && Object.assign(el("details", "", el("summary", "", heading), el("dl", "", ...cells)), { open })
  );
}

/** @param {RunDetails} details */
export function showManifest({ run, manifest, not_enforced }) {
  const { rules, http = [], verbs, limits, env, messages, model = [], engine } = manifest;
  const { programs = [], after = [], servers = {} } = manifest;
  /** @param {RuleList} rules */
  const isOwn = ({ floor, list }) => !floor && !list.startsWith("quiet.");
  const own = rules.filter(isOwn);
  /** @param {RuleList} rules */
  const restricts = ({ list }) => /deny|vetted/.test(list);
  const bounds = Object.entries(limits).map(([name, value]) => {
    const [key, write] = LIMITS[name] ?? [name, String];
    return /** @type {Entry} */ ([key, value === null ? [] : [write(value)]]);
  });
  fill(
    area("manifest"),
    section("Verbs", [["verbs", verbs]]),
    section("Grants", [
      ...entries(own.filter((list) => !restricts(list))),
      ["net.http", http],
      ["model", model],
      ["messages.send", messages?.send ?? []],
      ["messages.receive", messages?.receive ?? []],
    ]),
    section("Denies", entries(own.filter(restricts))),
    section("The engine's grants", [
      ...entries((engine?.rules ?? []).filter((list) => isOwn(list) && !restricts(list))),
      ["net.http", engine?.http ?? []],
    ]),
    ...Object.entries(servers).map(([name, { sandbox, ...table }]) =>
      section(`Server ${name}`, [
        ...keys(table),
        ...entries((sandbox?.rules ?? []).filter((list) => isOwn(list) && !restricts(list))),
        ["net.http", sandbox?.http ?? []],
      ]),
    ),
    ...programs.map((table, index) => section(`Rule ${index + 1} for programs`, keys(table))),
    ...after.map((table, index) => section(`Switch ${index + 1}`, keys(table))),
    section("Limits", bounds),
    section("Environment", [
      ["env.pass", env.pass],
      ["env.set", Object.entries(env.set).map(([name, value]) => `${name}=${value}`)],
    ]),
    section("The host's floor", entries(rules.filter(({ floor }) => floor)), false),
    section(`Not enforced by ${run.enforcement}`, [["gaps", not_enforced]], false),
    section("Seal", [["sha256", [run.manifest_sha256]]]),
  );
}
