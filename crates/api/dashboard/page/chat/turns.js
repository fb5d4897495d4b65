// A conversation as a request's messages.

import { urlOf } from "./pictures.js";

/** @import { Message } from "../lib/types.js" */

/**
 * The turns as templates want them: an answer without text is left out, and its question joins the next. Each has the
 * index of its first message.
 * @param {Message[]} messages
 */
export async function turnsOf(messages) {
  /** @type {{index: number, role: string, text: string, images: object[]}[]} */
  const turns = [];
  for (const [index, { role, content, pictures = [] }] of messages.entries()) {
    // An image that was refused would have every later message refused too.
    const wasRefused = messages[index + 1]?.error && !messages[index + 1]?.content;
    const sent = await Promise.all(wasRefused ? [] : pictures.map(async (one) => ({ ...one, url: await urlOf(one) })));
    const images = sent
      .filter(({ url }) => url)
      .map(({ url, name }) => ({ type: "image_url", image_url: { url }, filename: name }));
    const last = turns.at(-1);
    // Some templates refuse an answer whose question has been removed.
    if ((!content && !images.length) || (!last && role !== "user")) continue;
    // So would a question that is too long for the context, if it were joined to the next.
    if (messages[index + 1]?.is_too_long) continue;
    if (last?.role === role) {
      Object.assign(last, { text: `${last.text}\n\n${content}`, images: [...last.images, ...images] });
    } else turns.push({ index, role, text: content, images });
  }
  return turns.map(({ index, role, text, images }) => ({
    index,
    turn: { role, content: images.length ? [...images, { type: "text", text }] : text },
  }));
}
