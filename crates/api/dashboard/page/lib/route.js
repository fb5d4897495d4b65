// The address's fragment, `#/VIEW/SUBJECT`, which keeps the browser's history and bookmarks working.

import { Store } from "./ui.js";

function parse() {
  const [, view = "", ...rest] = location.hash.split("/");
  try {
    return { view, subject: decodeURIComponent(rest.join("/")) };
  } catch {
    return { view, subject: "" };
  }
}

export const route = new Store(parse());
addEventListener("hashchange", () => route.set(parse()));

/**
 * @param {string} view
 * @param {string} subject
 */
export const addressOf = (view, subject = "") => `#/${view}${subject && `/${encodeURIComponent(subject)}`}`;

/**
 * @param {string} view
 * @param {string} [subject]
 */
export function go(view, subject) {
  location.hash = addressOf(view, subject);
  route.set(parse());
}
