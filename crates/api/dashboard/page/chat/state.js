// This tab's conversations, kept in step with the browser's storage and so with other tabs.

import { go } from "../lib/route.js";
import { keep, onChange, RETRY_MS, read } from "../lib/storage.js";
import { Store } from "../lib/ui.js";
import * as stored from "./conversations.js";
import { eraseDraft, rescueDraft } from "./drafts.js";
import { erasePicture, isStored } from "./pictures.js";

/** @import { Conversation, Message, Picture } from "../lib/types.js" */

export const chat = new Store({
  conversations: /** @type {Conversation[]} */ ([]),
  /** How many entries are damaged or of another version. They are left as they are. */
  unreadable: 0,
  /** The model for a new conversation. */
  model: read("model") ?? "",
});

/** The ids of conversations for which the browser had no room. @type {Set<string>} */
const unsaved = new Set();

/** @param {string} id */
export const find = (id) => chat.state.conversations.find((one) => one.id === id);

/** @param {Conversation} conversation */
export const picturesOf = ({ messages }) => messages.flatMap(({ pictures = [] }) => pictures);

/** @param {Conversation} conversation */
export const isUnsaved = (conversation) => unsaved.has(conversation.id) || !picturesOf(conversation).every(isStored);

/** @type {(id: string, conversation: Conversation | undefined) => void} */
function hold(id, conversation) {
  const others = chat.state.conversations.filter((one) => one.id !== id);
  if (!conversation) unsaved.delete(id);
  chat.set({ conversations: conversation ? [conversation, ...others] : others });
}

/**
 * Merges this tab's copy with the stored one, and stores the result if that is news.
 * @param {string} id
 * @param {Conversation | undefined} own
 */
function sync(id, own = find(id)) {
  if (stored.deletedIds().includes(id)) {
    // A tab may have written it before it heard of the deletion.
    if (stored.isStored(id)) stored.erase(id);
    if (own) rescueDraft(id);
    return hold(id, undefined);
  }
  const known = stored.load(id);
  // Unless this tab has changed it, a missing entry went with the site's data, or belongs to a newer version by now.
  if (!known && !unsaved.has(id)) return hold(id, undefined);
  const merged = known && own ? stored.merge(known, own) : (known ?? own);
  const isForeign = !known && stored.isStored(id);
  if (!merged || JSON.stringify(merged) === JSON.stringify(known) || (!isForeign && stored.save(merged))) {
    unsaved.delete(id);
  } else unsaved.add(id);
  hold(id, merged);
}

function syncAll() {
  for (const id of new Set([...stored.storedIds(), ...chat.state.conversations.map((one) => one.id)])) sync(id);
  countUnreadable();
}

const countUnreadable = () => chat.set({ unreadable: stored.storedIds().filter((id) => !find(id)).length });

/** Stores a new or changed conversation. @param {Conversation} conversation */
export function commit(conversation) {
  unsaved.add(conversation.id);
  sync(conversation.id, conversation);
}

/**
 * Changes a conversation as it is stored now, unless it has been deleted.
 * @param {string} id
 * @param {(conversation: Conversation) => Partial<Conversation>} changesTo
 */
export function change(id, changesTo) {
  sync(id);
  const conversation = find(id);
  if (conversation) commit({ ...conversation, ...changesTo(conversation) });
}

/**
 * The same for one message.
 * @param {string} id
 * @param {string} messageId
 * @param {(message: Message) => Message} revised
 */
export function revise(id, messageId, revised) {
  const next = (/** @type {Message} */ one) =>
    one.id === messageId ? { ...revised(one), revision: one.revision + 1 } : one;
  change(id, ({ messages }) => ({ messages: messages.map(next) }));
}

/** Erases those that no conversation has: two tabs may have held the same draft. @param {Picture[]} pictures */
export function releasePictures(pictures) {
  const used = new Set(chat.state.conversations.flatMap(picturesOf).map(({ id }) => id));
  pictures.filter(({ id }) => !used.has(id)).forEach(erasePicture);
}

/**
 * @param {string} id
 * @param {Message} message
 */
export function removeMessage(id, message) {
  change(id, ({ messages, removed }) => ({
    messages: messages.filter((one) => one.id !== message.id),
    removed: [...removed, message.id],
  }));
  releasePictures(message.pictures ?? []);
}

/** @param {Conversation} conversation */
export function forget(conversation) {
  const { id } = conversation;
  eraseDraft(id);
  stored.erase(id);
  hold(id, undefined);
  releasePictures(picturesOf(conversation));
  saveUnsaved();
}

/**
 * @param {string} model
 * @param {string} [id] The conversation that takes it, besides new ones.
 */
export function chooseModel(model, id) {
  if (id) change(id, ({ revision }) => ({ model, revision: revision + 1 }));
  keep("model", model);
  chat.set({ model });
}

/** @param {string} model */
export function chatWith(model) {
  chooseModel(model);
  go("chat");
}

function saveUnsaved() {
  for (const id of [...unsaved]) sync(id);
}

syncAll();
setInterval(saveUnsaved, RETRY_MS);
onChange((name) => {
  if (name === null || stored.listsDeleted(name)) return syncAll();
  const id = stored.idIn(name);
  if (id !== undefined) sync(id);
  countUnreadable();
});
// A page that comes back from the browser's history has heard no events meanwhile.
addEventListener("pageshow", ({ persisted }) => persisted && syncAll());
addEventListener("beforeunload", (event) => {
  saveUnsaved();
  if (chat.state.conversations.some(isUnsaved)) event.preventDefault();
});
