// The dialog that asks before runs are killed.

import { area, el, fill, part } from "./dom.js";

const dialog = part("confirm", HTMLDialogElement);

/**
 * Resolves to whether the user agrees.
 * @param {string} question
 * @param {string[]} runIds
 * @returns {Promise<boolean>}
 */
export function confirmKill(question, runIds) {
  const them = runIds.length > 1 ? "them" : "it";
  fill(area("confirm-question"), question);
  fill(area("confirm-runs"), ...runIds.map((runId) => el("li", "", el("code", "", runId))));
  fill(area("confirm-no"), `Keep ${them}`);
  fill(area("confirm-yes"), `Kill ${them}`);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

area("confirm-no").addEventListener("click", () => dialog.close());
area("confirm-yes").addEventListener("click", () => dialog.close("yes"));
