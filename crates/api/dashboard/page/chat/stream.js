// One streamed chat completion.

import { ApiError, send } from "../lib/api.js";

/** @import { Answer } from "../lib/types.js" */

const FAILOVER = ": failover ";
/** The node sends a comment after every 5 s of silence, and its status within 10 s. */
const SILENCE_MS = 45_000;

/**
 * @param {Answer} answer
 * @param {string} line
 */
function take(answer, line) {
  if (line.startsWith(FAILOVER)) answer.failover = JSON.parse(line.slice(FAILOVER.length)).cause;
  if (!line.startsWith("data: {")) return;
  const { choices, model, timings, error } = JSON.parse(line.slice("data: ".length));
  if (error) throw new ApiError(error.message, 200, error.code);
  const { delta, finish_reason } = choices[0] ?? {};
  answer.content += delta?.content ?? "";
  if (delta?.reasoning_content) answer.reasoning = (answer.reasoning ?? "") + delta.reasoning_content;
  for (const { index, function: part } of delta?.tool_calls ?? []) {
    answer.calls ??= [];
    answer.calls[index] ??= { name: "", arguments: "" };
    answer.calls[index].name += part?.name ?? "";
    answer.calls[index].arguments += part?.arguments ?? "";
  }
  // A node with a default model answers with that for a name that it does not know.
  if (model) answer.model = model;
  if (finish_reason) answer.ending = finish_reason === "length" ? "length" : "stop";
  if (timings) answer.timings = timings;
}

/**
 * Fills `answer` as the answer arrives, and throws unless the node says that it is complete.
 * @param {object} request
 * @param {Answer} answer
 * @param {AbortSignal} stop
 * @param {() => void} onProgress
 */
export async function streamAnswer(request, answer, stop, onProgress) {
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
      for (const line of lines) take(answer, line);
      onProgress();
    }
    if (!answer.ending) throw new Error("The connection to this node broke before the answer ended.");
  } finally {
    clearTimeout(timer);
    silence.abort();
  }
}
