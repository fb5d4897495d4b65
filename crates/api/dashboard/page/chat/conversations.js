// Conversations in the browser's storage, one entry each.
//
// Tabs cannot lock an entry: Web Locks are missing from pages that come over plain HTTP. So a tab never writes its copy
// as it is, but merged with the stored one, and writes again if another tab's write turns out to lack something.

import { keep, namesStarting, read, readJson, write } from "../lib/storage.js";

/** @import { Conversation, Message } from "../lib/types.js" */

const VERSION = 1;
const ENTRY = "conversation.";
/** The latest ids of deleted conversations, so that no tab brings one back. */
const DELETED = "deleted";
const MOST_DELETED = 256;
const TITLE_LENGTH = 80;

/** @type {(list: unknown, isItem: (item: any) => boolean) => boolean} */
const isListOf = (list, isItem) => list === undefined || (Array.isArray(list) && list.every((item) => isItem(item)));
/** @param {unknown[]} texts */
const areTexts = (...texts) => texts.every((text) => typeof text === "string");

/** @param {any} one */
const isAnswer = (one) =>
  areTexts(one?.content, ...[one?.model, one?.reasoning, one?.failover, one?.error].map((text) => text ?? "")) &&
  isListOf(one.calls, (call) => areTexts(call?.name, call?.arguments));

/** @param {any} one */
const isMessage = (one) =>
  isAnswer(one) &&
  ["user", "assistant"].includes(one.role) &&
  isListOf(one.pictures, (picture) => areTexts(picture?.id, picture?.name)) &&
  [one.earlier, one.later].every((answers) => isListOf(answers, isAnswer));

/**
 * Undefined if it is missing, damaged or of another version. Fields that may be absent are filled in.
 * @param {string} id
 * @returns {Conversation | undefined}
 */
export function load(id) {
  const stored = readJson(ENTRY + id);
  const isSound =
    stored?.version === VERSION &&
    stored.id === id &&
    areTexts(stored.title, stored.model ?? "") &&
    isListOf(stored.messages ?? null, isMessage) &&
    isListOf(stored.removed, areTexts);
  if (!isSound) return undefined;
  /** @type {Message[]} */
  const messages = stored.messages.map((/** @type {object} */ one, /** @type {number} */ index) => ({
    id: `at-${index}`,
    revision: 0,
    ...one,
  }));
  return { model: messages.findLast((one) => one.model)?.model ?? "", revision: 0, removed: [], ...stored, messages };
}

export const storedIds = () => namesStarting(ENTRY).map((name) => name.slice(ENTRY.length));

/** @param {string} id */
export const isStored = (id) => read(ENTRY + id) !== null;

/** The id of the conversation that an entry holds, if it holds one. @param {string} name */
export const idIn = (name) => (name.startsWith(ENTRY) ? name.slice(ENTRY.length) : undefined);

/** @param {string} name */
export const listsDeleted = (name) => name === DELETED;

/** @returns {string[]} */
export const deletedIds = () => [readJson(DELETED) ?? []].flat();

/**
 * Every message that either has and neither has removed, at its latest revision. The stored order stands, and so does
 * the stored side of a tie, so all tabs come to the same result.
 * @param {Conversation} stored
 * @param {Conversation} own
 * @returns {Conversation}
 */
export function merge(stored, own) {
  const removed = [...new Set([...stored.removed, ...own.removed])];
  const messages = new Map(stored.messages.map((message) => [message.id, message]));
  for (const message of own.messages) {
    if (message.revision > (messages.get(message.id)?.revision ?? -1)) messages.set(message.id, message);
  }
  for (const id of removed) messages.delete(id);
  const { model, revision } = own.revision > stored.revision ? own : stored;
  const updated = Math.max(stored.updated, own.updated) || own.updated;
  return { ...stored, model, revision, updated, removed, messages: [...messages.values()] };
}

/** Says whether there was room. @param {Conversation} conversation */
export const save = (conversation) => write(ENTRY + conversation.id, JSON.stringify(conversation));

/** @param {string} id */
export function erase(id) {
  const mark = () => keep(DELETED, JSON.stringify([...new Set([...deletedIds(), id])].slice(-MOST_DELETED)));
  // The mark comes first, so that no tab takes the entry for lost. A full storage has room for it only afterwards.
  mark();
  write(ENTRY + id, null);
  mark();
}

/** `randomUUID` is missing from pages that come over plain HTTP. */
export const newId = () => [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");

/**
 * @param {string} opening The first message.
 * @param {string} model
 * @returns {Conversation}
 */
export function begin(opening, model) {
  const title = [...opening.slice(0, 4 * TITLE_LENGTH).replace(/\s+/g, " ")].slice(0, TITLE_LENGTH).join("");
  return { version: VERSION, id: newId(), title, updated: Date.now(), model, revision: 0, removed: [], messages: [] };
}
