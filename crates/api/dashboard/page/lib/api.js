// Requests to the node that served the page. Paths are relative, so that it works under a proxy's prefix.

import { read, write } from "./storage.js";
import { useEffect, useState } from "./ui.js";

const ANSWER_DEADLINE_MS = 90_000;
const LISTING_MS = 3000;

let key = read("key", "sessionStorage") ?? read("key");

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if the node did not answer.
   * @param {string} [code]
   */
  constructor(message, status, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

export const hasKey = () => key !== null;

/**
 * @param {string | null} text
 * @param {boolean} remember Whether it outlasts the tab.
 */
export function setKey(text, remember) {
  key = text;
  write("key", remember ? null : text, "sessionStorage");
  write("key", remember ? text : null);
}

// A key that is not remembered lies in each tab's own storage, so the others have to be told.
const tabs = new BroadcastChannel("pyrosome.key");

/** Locks every tab of this address. */
export function forgetKey() {
  setKey(null, false);
  tabs.postMessage("forget");
}

/** @param {() => void} listener Called once this tab has forgotten the key on another's word. */
export const onKeyForgotten = (listener) =>
  tabs.addEventListener("message", () => {
    setKey(null, false);
    listener();
  });

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/**
 * A POST if there is a body.
 * @param {string} path
 * @param {{body?: object, signal?: AbortSignal}} options
 */
export async function send(path, { body, signal } = {}) {
  const headers = { ...(key && { authorization: `Bearer ${key}` }), "content-type": "application/json" };
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(path, { ...request, cache: "no-store" }).catch(() => {
    throw new ApiError("This node does not answer. Check that `pyrosome serve` still runs.", 0);
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  const { message = `The node answered ${response.status}.`, code } = refusal?.error ?? {};
  throw new ApiError(message, response.status, code);
}

/**
 * @param {string} path
 * @param {object} [body]
 * @param {AbortSignal} signal
 */
export async function ask(path, body, signal = AbortSignal.timeout(ANSWER_DEADLINE_MS)) {
  return (await send(path, { body, signal })).json();
}

/**
 * Asks again whenever the request or `occasion` changes. The last value stays in view unless the request has changed.
 * @template T
 * @param {string | null} path Null asks nothing.
 * @param {object} [body]
 * @param {unknown} [occasion]
 * @param {number} pause Milliseconds before it asks.
 * @returns {{value?: T, error?: string, busy: boolean, isFirst: boolean}} `isFirst` while this request has had no answer.
 */
export function useAnswer(path, body, occasion, pause = 0) {
  const request = JSON.stringify([path, body]);
  const [last, setLast] = useState({ request: "", occasion, outcome: {} });
  useEffect(() => {
    if (path === null) return;
    const leaving = new AbortController();
    const settle = (/** @type {object} */ outcome) => leaving.signal.aborted || setLast({ request, occasion, outcome });
    const start = () =>
      ask(path, body, AbortSignal.any([leaving.signal, AbortSignal.timeout(ANSWER_DEADLINE_MS)])).then(
        (value) => settle({ value }),
        (error) => settle({ error: messageOf(error) }),
      );
    const timer = setTimeout(start, pause);
    return () => {
      clearTimeout(timer);
      leaving.abort();
    };
  }, [request, occasion]);
  if (last.request !== request) return { busy: path !== null, isFirst: path !== null };
  return { ...last.outcome, busy: last.occasion !== occasion, isFirst: false };
}

/**
 * The same for a list of files, which a terminal can change without a trace in the status. So it also asks now and then.
 * @template T
 * @param {string} path
 * @param {string} occasion
 * @returns {{value?: T, error?: string}}
 */
export function useListing(path, occasion) {
  const [round, setRound] = useState(0);
  const answer = useAnswer(path, undefined, `${occasion} ${round}`);
  useEffect(() => {
    const timer = answer.busy ? undefined : setInterval(() => document.hidden || setRound(round + 1), LISTING_MS);
    return () => clearInterval(timer);
  }, [answer.busy, round]);
  return /** @type {{value?: T, error?: string}} */ (answer);
}
