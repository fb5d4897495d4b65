// One streamed chat completion.

import { send } from "../lib/api.js";

/** @import { Message } from "../lib/types.js" */

const FAILOVER = ": failover ";
/** The node sends a comment after every 5 s of silence, and its status within 10 s. */
const SILENCE_MS = 45_000;

/**
 * @param {Message} message
 * @param {string} line
 */
function take(message, line) {
  if (line.startsWith(FAILOVER)) message.failover = JSON.parse(line.slice(FAILOVER.length)).cause;
  if (!line.startsWith("data: {")) return;
  const { choices, timings, error } = JSON.parse(line.slice("data: ".length));
  if (error) throw new Error(error.message);
  const { delta, finish_reason } = choices[0] ?? {};
  message.content += delta?.content ?? "";
  if (delta?.reasoning_content) message.reasoning = (message.reasoning ?? "") + delta.reasoning_content;
  if (finish_reason) message.ending = finish_reason === "length" ? "length" : "stop";
  if (timings) message.timings = timings;
}

/**
 * Fills `message` as the answer arrives, and throws unless the node says that it is complete.
 * @param {object} request
 * @param {Message} message
 * @param {AbortSignal} stop
 * @param {() => void} onProgress
 */
export async function streamAnswer(request, message, stop, onProgress) {
  const silence = new AbortController();
  const watch = () => setTimeout(() => silence.abort(), SILENCE_MS);
  let timer = watch();
  try {
    const signal = AbortSignal.any([stop, silence.signal]);
    const response = await send("v1/chat/completions", { body: { ...request, stream: true }, signal });
    const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (;;) {
      const chunk = await reader?.read().catch(() => undefined);
      if (!chunk || chunk.done) break;
      clearTimeout(timer);
      timer = watch();
      const lines = (unfinished + chunk.value).split("\n");
      unfinished = lines.pop() ?? "";
      for (const line of lines) take(message, line);
      onProgress();
    }
    if (!message.ending) throw new Error("The connection to this node broke before the answer ended.");
  } finally {
    clearTimeout(timer);
    silence.abort();
  }
}
