// Asking for answers. They belong to the tab and not to its view, so they go on while another is shown.

import { ApiError, messageOf } from "../lib/api.js";
import { refresh } from "../lib/live.js";
import { go } from "../lib/route.js";
import { begin, newId } from "./conversations.js";
import { loadSettings, requestFields } from "./settings.js";
import { change, chat, commit, find, revise } from "./state.js";
import { streamAnswer } from "./stream.js";
import { turnsOf } from "./turns.js";

/** @import { Answer, Conversation, Draft, Message } from "../lib/types.js" */
/** @typedef {{id: string, messageId: string, answer: Answer, stop: AbortController, start?: () => void}} Run */

/** A fast model sends tokens more often than they are worth drawing, or storing. */
const DRAW_MS = 50;
const SAVE_MS = 1000;
/** A browser gives all tabs six connections to one address, and the rest of the page needs some. */
export const MOST_STREAMS = 4;
/** After this long without a write, the tab that wrote an answer is gone. A hidden tab's timers run once a minute. */
const LEASE_MS = 90_000;
/** Firefox cuts a page's requests as soon as it begins to leave, which may then be called off. */
const LEAVING_MS = 5000;

/** This tab's answers in progress, by the id of their conversation. `start` is set while one waits. @type {Map<string, Run>} */
export const runs = new Map();

/** Why a further try left nothing, by the id of the message, which still has its earlier answer. @type {Map<string, string>} */
export const failedTries = new Map();

let beganToLeave = -Infinity;

/** Whether some tab is writing it. @param {Message} message */
export const isWritten = ({ writing }) => !!writing && writing.until > Date.now();

/** @param {Answer} answer */
export const isEmpty = ({ content, reasoning, calls }) => !content && !reasoning && !calls?.length;

/** @type {(message: Message) => Answer} */
const shownIn = ({ id, revision, role, pictures, earlier, later, writing, ...answer }) => answer;

/** @param {Message} message */
export const triesOf = (message) => [...(message.earlier ?? []), shownIn(message), ...(message.later ?? [])];

/** @type {(message: Message, tries: Answer[], index: number) => Message} */
const showing = ({ id, revision, role }, tries, index) => ({
  ...{ id, revision, role, ...tries[index] },
  ...(index > 0 && { earlier: tries.slice(0, index) }),
  ...(index < tries.length - 1 && { later: tries.slice(index + 1) }),
});

/**
 * @param {string} id
 * @param {string} messageId
 * @param {number} index
 */
export function showTry(id, messageId, index) {
  failedTries.delete(messageId);
  revise(id, messageId, (message) => showing(message, triesOf(message), index));
}

/** Starts the answers whose turn has come among those of all tabs, and stops those whose message is gone. */
function schedule() {
  const written = chat.state.conversations.flatMap(({ messages }) => messages.filter(isWritten));
  written.sort((a, b) => (a.writing?.since ?? 0) - (b.writing?.since ?? 0) || a.id.localeCompare(b.id));
  for (const run of runs.values()) {
    if (!find(run.id)?.messages.some(({ id }) => id === run.messageId)) run.stop.abort();
    if (run.stop.signal.aborted || written.findIndex(({ id }) => id === run.messageId) < MOST_STREAMS) run.start?.();
  }
}

/** @param {Run} run */
function checkpoint({ id, messageId, answer }) {
  const renewed = (/** @type {Message} */ { writing }) => ({
    since: writing?.since ?? 0,
    until: Date.now() + LEASE_MS,
  });
  revise(id, messageId, (message) => ({ ...message, ...structuredClone(answer), writing: renewed(message) }));
}

/**
 * A further try that left nothing does not take the place of the answer that was shown.
 * @param {Run} run
 * @param {number} shownBefore
 */
function conclude(run, shownBefore) {
  const { id, messageId, answer } = run;
  if (runs.get(id) !== run) return;
  runs.delete(id);
  revise(id, messageId, (message) => {
    const earlier = message.earlier ?? [];
    if (!isEmpty(answer) || !earlier.length) return showing(message, [...earlier, answer], earlier.length);
    if (answer.error) failedTries.set(messageId, answer.error);
    return showing(message, earlier, Math.min(shownBefore, earlier.length - 1));
  });
}

/**
 * @param {Run} run
 * @param {Message[]} history
 * @param {() => void} onProgress
 */
async function request({ answer, stop }, history, onProgress) {
  const [settings, turns] = [loadSettings(), await turnsOf(history)];
  const system = settings.system.trim() ? [{ role: "system", content: settings.system }] : [];
  const messages = [...system, ...turns.map(({ turn }) => turn)];
  const body = { truncation: "auto", ...requestFields(settings), model: answer.model, messages };
  await streamAnswer(body, answer, stop.signal, onProgress);
  const dropped = answer.timings?.dropped_messages;
  if (dropped) answer.left_out = turns[dropped]?.index;
}

/**
 * Writes a new try at the answer that has this id, with the conversation's model.
 * @param {string} id
 * @param {string} messageId
 */
export async function answerAgain(id, messageId) {
  const { model = "", messages = [] } = find(id) ?? {};
  const position = messages.findIndex((message) => message.id === messageId);
  if (position < 0 || runs.has(id) || isWritten(messages[position])) return;
  const shownBefore = messages[position].earlier?.length ?? 0;
  /** @type {Answer} */
  const answer = { content: "", model };
  failedTries.delete(messageId);
  revise(id, messageId, (message) => {
    const kept = triesOf(message).filter((one) => !isEmpty(one));
    const writing = { since: Date.now(), until: Date.now() + LEASE_MS };
    return { ...showing(message, [...kept, { ...answer }], kept.length), writing };
  });

  /** @type {Run} */
  const run = { id, messageId, answer, stop: new AbortController() };
  const turn = new Promise((start) => Object.assign(run, { start }));
  const leave = () => {
    answer.ending ??= "stopped";
    conclude(run, shownBefore);
    run.stop.abort();
  };
  let [drawing, saved] = [0, performance.now()];
  const save = () => {
    saved = performance.now();
    if (runs.get(id) === run) checkpoint(run);
  };
  const draw = () => {
    drawing = 0;
    chat.set({});
  };
  const onProgress = () => {
    if (!drawing) drawing = setTimeout(draw, DRAW_MS);
    // A hidden tab's timers are slowed, and its requests are not.
    if (performance.now() - saved > SAVE_MS) save();
  };
  const saving = setInterval(save, SAVE_MS);
  runs.set(id, run);
  run.stop.signal.addEventListener("abort", () => run.start?.());
  addEventListener("pagehide", leave);
  chat.set({});
  try {
    await turn;
    run.start = undefined;
    await request(run, messages.slice(0, position), onProgress);
  } catch (error) {
    if (run.stop.signal.aborted || performance.now() - beganToLeave < LEAVING_MS) answer.ending = "stopped";
    else {
      answer.error = messageOf(error);
      if (error instanceof ApiError && error.code === "context_length_exceeded") answer.is_too_long = true;
    }
  }
  clearInterval(saving);
  removeEventListener("pagehide", leave);
  conclude(run, shownBefore);
  refresh();
}

/**
 * Adds messages to a conversation, and an answer to them. Stored in one step, they stay together.
 * @param {string} id
 * @param {Message[]} questions
 */
export function answerAfter(id, questions = []) {
  /** @type {Message} */
  const answer = { id: newId(), revision: 0, role: "assistant", content: "" };
  change(id, ({ messages }) => ({ messages: [...messages, ...questions, answer], updated: Date.now() }));
  answerAgain(id, answer.id);
}

/**
 * @param {Conversation | undefined} known Undefined starts a conversation.
 * @param {Draft} question
 * @param {string} model For a conversation that has none yet.
 */
export function say(known, { text, pictures }, model) {
  if (known) change(known.id, (own) => (own.model ? {} : { model, revision: own.revision + 1 }));
  // Another tab may just have deleted it.
  const conversation = (known && find(known.id)) ?? begin(text || (pictures[0]?.name ?? ""), model);
  commit(conversation);
  answerAfter(conversation.id, [
    { id: newId(), revision: 0, role: "user", content: text, ...(pictures.length > 0 && { pictures }) },
  ]);
  go("chat", conversation.id);
}

chat.listeners.add(schedule);
addEventListener("beforeunload", () => {
  beganToLeave = performance.now();
});
