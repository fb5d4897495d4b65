// Messages that are not yet sent, by the id of their conversation, which is empty for a new one.
//
// A tab keeps its own, so that two tabs never type over each other. The last one typed is also kept for all tabs, and so
// outlasts its own.

import { keep, read, readJson } from "../lib/storage.js";

/** @import { Draft } from "../lib/types.js" */

const ENTRY = "draft.";
const OWN = "sessionStorage";
/** @type {Draft} */
const EMPTY = { text: "", pictures: [] };

/** @type {(stored: any) => Draft | undefined} */
const checked = (stored) => (typeof stored?.text === "string" && Array.isArray(stored.pictures) ? stored : undefined);

/** @param {string} id */
export const draftOf = (id) => checked(readJson(ENTRY + id, OWN)) ?? checked(readJson(ENTRY + id)) ?? EMPTY;

/**
 * @param {string} id
 * @param {Draft} draft
 */
export function setDraft(id, draft) {
  if (!draft.text && !draft.pictures.length) return clearDraft(id);
  keep(ENTRY + id, JSON.stringify(draft), OWN);
  keep(ENTRY + id, JSON.stringify(draft));
}

/** Another tab's draft stays, and does not show up here. @param {string} id */
export function clearDraft(id) {
  if (read(ENTRY + id) === JSON.stringify(draftOf(id))) keep(ENTRY + id, null);
  keep(ENTRY + id, read(ENTRY + id) === null ? null : JSON.stringify(EMPTY), OWN);
}

/** @param {string} id */
export function eraseDraft(id) {
  keep(ENTRY + id, null);
  keep(ENTRY + id, null, OWN);
}

/** Moves what was typed in this tab to a new chat, when another tab has deleted its conversation. @param {string} id */
export function rescueDraft(id) {
  const [own, waiting] = [checked(readJson(ENTRY + id, OWN)), draftOf("")];
  eraseDraft(id);
  if (!own) return;
  const text = [waiting.text, own.text].filter(Boolean).join("\n\n");
  setDraft("", { text, pictures: [...waiting.pictures, ...own.pictures] });
}
