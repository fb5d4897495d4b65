// The conversations and their answers, which go on while another view is shown.

import { messageOf } from "../lib/api.js";
import { refresh } from "../lib/live.js";
import { go } from "../lib/route.js";
import { read, write } from "../lib/storage.js";
import { Store } from "../lib/ui.js";
import { begin, erase, loadAll, save } from "./conversations.js";
import { loadSettings, requestFields } from "./settings.js";
import { streamAnswer } from "./stream.js";

/** @import { Conversation, Message } from "../lib/types.js" */

/** A fast model sends tokens more often than they are worth drawing. */
const DRAW_MS = 50;

export const chat = new Store({
  ...loadAll(),
  model: read("model") ?? "",
  /** The ids of conversations for which the browser had no room. */
  unsaved: /** @type {string[]} */ ([]),
});

/** What stops each answer in progress, by its conversation's id. @type {Map<string, AbortController>} */
export const answering = new Map();

/** Messages not yet sent, by their conversation's id. @type {Map<string, string>} */
export const drafts = new Map();

/** @param {Conversation} conversation */
function keep(conversation) {
  const unsaved = chat.state.unsaved.filter((id) => id !== conversation.id);
  chat.set({ unsaved: save(conversation) ? unsaved : [...unsaved, conversation.id] });
}

addEventListener("storage", () => {
  const { conversations, unreadable } = loadAll();
  const isAhead = (/** @type {Conversation} */ { id }) => answering.has(id) || chat.state.unsaved.includes(id);
  const ahead = chat.state.conversations.filter(isAhead);
  chat.set({ unreadable, conversations: [...ahead, ...conversations.filter((one) => !isAhead(one))] });
});

addEventListener("pagehide", () => {
  for (const conversation of chat.state.conversations) if (answering.has(conversation.id)) save(conversation);
});

/** @param {string} model */
export function chooseModel(model) {
  write("model", model);
  chat.set({ model });
}

/** @param {string} model */
export function chatWith(model) {
  chooseModel(model);
  go("chat");
}

/** The turns as templates want them: an answer that never began is left out, and its question joins the next. @param {Message[]} messages */
function turnsOf(messages) {
  /** @type {Message[]} */
  const turns = [];
  for (const { role, content } of messages.filter((message) => message.content)) {
    const last = turns.at(-1);
    if (last?.role === role) last.content += `\n\n${content}`;
    else turns.push({ role, content });
  }
  return turns;
}

/**
 * @param {Conversation} conversation
 * @param {string} model
 */
async function answer(conversation, model) {
  const settings = loadSettings();
  const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  const messages = [...system, ...turnsOf(conversation.messages)];
  /** @type {Message} */
  const message = { role: "assistant", content: "", model };
  const stop = new AbortController();
  conversation.messages.push(message);
  conversation.updated = Date.now();
  answering.set(conversation.id, stop);
  keep(conversation);

  let timer = 0;
  const draw = () => {
    timer = 0;
    chat.set({});
  };
  try {
    await streamAnswer({ ...requestFields(settings), model, messages }, message, stop.signal, () => {
      if (!timer) timer = setTimeout(draw, DRAW_MS);
    });
  } catch (error) {
    if (stop.signal.aborted) message.ending = "stopped";
    else message.error = messageOf(error);
  }
  answering.delete(conversation.id);
  if (chat.state.conversations.includes(conversation)) keep(conversation);
  refresh();
}

/**
 * @param {Conversation | undefined} known Undefined starts a conversation.
 * @param {string} content
 * @param {string} model
 */
export function say(known, content, model) {
  const conversation = known ?? begin(content);
  conversation.messages.push({ role: "user", content });
  if (!known) chat.set({ conversations: [conversation, ...chat.state.conversations] });
  answer(conversation, model);
  go("chat", conversation.id);
}

/**
 * @param {Conversation} conversation
 * @param {string} model
 */
export function answerAgain(conversation, model) {
  conversation.messages.pop();
  answer(conversation, model);
}

/** @param {string} id */
export function forget(id) {
  answering.get(id)?.abort();
  erase(id);
  const { conversations, unsaved } = chat.state;
  chat.set({
    conversations: conversations.filter((one) => one.id !== id),
    unsaved: unsaved.filter((one) => one !== id),
  });
}
