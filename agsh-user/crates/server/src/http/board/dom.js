// DOM helpers. The page is built from nodes and never from markup, so that text from a run cannot inject HTML.

import { forgetLogin, LoggedOut } from "./api.js";

const TOAST_MS = 8000;

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} classes
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function el(tag, classes, ...children) {
  const element = document.createElement(tag);
  if (classes) element.className = classes;
  fill(element, ...children);
  return element;
}

/** @param {Element} element @param {Child[]} children */
export function fill(element, ...children) {
  element.replaceChildren(...children.flatMap((child) => (child ? [child] : [])));
}

/** @template {HTMLElement} T @param {string} id @param {new () => T} type @returns {T} */
export function part(id, type) {
  const element = document.getElementById(id);
  if (element instanceof type) return element;
  throw new Error(`the page has no #${id}`);
}

/** @param {string} id */
export function area(id) {
  return part(id, HTMLElement);
}

/** @param {string} runId @param {string} classes @param {Child[]} children */
export function runLink(runId, classes, ...children) {
  return Object.assign(el("a", classes, ...children), { href: `#${runId}` });
}

/** @type {WeakMap<Element, string>} */
const versions = new WeakMap();

/**
 * Updates `parent` to have one child for each item. A child whose `version` is unchanged is reused, which preserves
 * anything that the user has typed, expanded or selected in it.
 * @template T
 * @param {Element} parent
 * @param {T[]} items
 * @param {(item: T) => string} version
 * @param {(item: T) => Element} draw
 */
export function reconcile(parent, items, version, draw) {
  const kept = new Map([...parent.children].map((child) => [versions.get(child), child]));
  const wanted = items.map((item) => {
    const key = version(item);
    const child = kept.get(key) ?? draw(item);
    versions.set(child, key);
    kept.delete(key);
    return child;
  });
  for (const child of kept.values()) child.remove();
  let next = parent.firstElementChild;
  for (const child of wanted) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** Reloads to the login form, so that none of the previous user's data stays on the page. */
export function leave() {
  forgetLogin();
  sessionStorage.clear();
  location.reload();
}

/** @param {unknown} error */
export function explain(error) {
  // fetch throws a TypeError on a network failure.
  if (error instanceof TypeError) return "agsh cannot be reached";
  if (error instanceof DOMException && error.name === "TimeoutError") return "agsh is not answering";
  return error instanceof Error ? error.message : String(error);
}

/** @param {unknown} error */
export function complain(error) {
  if (error instanceof LoggedOut) return leave();
  const toast = area("toasts").appendChild(el("p", "card", explain(error)));
  setTimeout(() => toast.remove(), TOAST_MS);
}

/**
 * Runs `work` when `button` is clicked, and disables the button until it finishes.
 * @param {HTMLButtonElement} button
 * @param {() => Promise<unknown>} work
 */
export function onPress(button, work) {
  button.addEventListener("click", () => {
    button.disabled = true;
    work()
      .catch(complain)
      .finally(() => (button.disabled = false));
  });
  return button;
}

/**
 * Throttles `work`: calls never overlap, are at least `restMs` apart, and one always follows the last request.
 * @param {number} restMs
 * @param {() => Promise<void> | void} work
 */
export function paced(restMs, work) {
  let [busy, wanted] = [false, false];
  const serve = async () => {
    busy = true;
    while (wanted) {
      wanted = false;
      await Promise.resolve().then(work).catch(complain);
      await sleep(restMs);
    }
    busy = false;
  };
  return () => {
    wanted = true;
    if (!busy) void serve();
  };
}

/** @param {number} ms @returns {Promise<void>} */
export function sleep(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}
