// Messages that are not yet sent, by the id of their conversation, which is empty for a new one.
//
// A tab keeps its own, so that two tabs never type over each other. A list for all tabs has a copy of each, which
// outlasts its tab. A tab that has none of its own shows the last of those.

import { keep, onChange, readJson } from "../lib/storage.js";
import { newId } from "./conversations.js";

/** @import { Draft } from "../lib/types.js" */
/** @typedef {Draft & {key?: string}} StoredDraft */

const ENTRY = "draft.";
const OWN = "sessionStorage";
/** @type {StoredDraft} */
const EMPTY = { text: "", pictures: [] };

/**
 * @param {any} stored
 * @returns {stored is StoredDraft}
 */
const isDraft = (stored) => typeof stored?.text === "string" && Array.isArray(stored.pictures);

/** @param {string} id */
const ownOf = (id) => [readJson(ENTRY + id, OWN)].find(isDraft);

/** @param {string} id */
const sharedOf = (id) => [readJson(ENTRY + id)].flat().filter(isDraft);

/** @type {(id: string, drafts: StoredDraft[]) => void} */
const share = (id, drafts) => keep(ENTRY + id, drafts.length ? JSON.stringify(drafts) : null);

/** @param {string} id */
export const draftOf = (id) => ownOf(id) ?? sharedOf(id).at(-1) ?? EMPTY;

/**
 * It takes the place of the one that this tab shows.
 * @param {string} id
 * @param {Draft} draft
 */
export function setDraft(id, { text, pictures }) {
  const { key: shown } = draftOf(id);
  const own = text || pictures.length ? [{ key: ownOf(id)?.key ?? newId(), text, pictures }] : [];
  keep(ENTRY + id, JSON.stringify(own[0] ?? EMPTY), OWN);
  share(id, [...sharedOf(id).filter(({ key }) => key !== shown), ...own]);
}

/** @param {string} id */
export const clearDraft = (id) => setDraft(id, EMPTY);

/** @param {string} id */
export function eraseDraft(id) {
  keep(ENTRY + id, null, OWN);
  share(id, []);
}

/** Moves what was typed in this tab to a new chat, when another tab has deleted its conversation. @param {string} id */
export function rescueDraft(id) {
  const [own, waiting] = [ownOf(id), draftOf("")];
  eraseDraft(id);
  if (!own?.key) return;
  const text = [waiting.text, own.text].filter(Boolean).join("\n\n");
  setDraft("", { text, pictures: [...waiting.pictures, ...own.pictures] });
}

// Another tab has taken this one's draft for that of a closed tab.
onChange((name) => {
  if (!name?.startsWith(ENTRY)) return;
  const id = name.slice(ENTRY.length);
  const [own, shared] = [ownOf(id), sharedOf(id)];
  if (own?.key && !shared.some(({ key }) => key === own.key)) share(id, [own, ...shared]);
});
