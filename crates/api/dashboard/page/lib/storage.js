// The browser's storage, which may be full or forbidden.

const PREFIX = "pyrosome.";

/** No event tells a page that the browser has room again. */
export const RETRY_MS = 1000;

/** @typedef {"localStorage" | "sessionStorage"} Area */

/** What `keep` has yet to write, by name. @type {Record<Area, Map<string, string | null>>} */
const waiting = { localStorage: new Map(), sessionStorage: new Map() };

/**
 * @param {string} name
 * @param {Area} area
 */
export function read(name, area = "localStorage") {
  if (waiting[area].has(name)) return waiting[area].get(name) ?? null;
  try {
    return window[area].getItem(PREFIX + name);
  } catch {
    return null;
  }
}

/**
 * Null removes the entry. Says whether it worked.
 * @param {string} name
 * @param {string | null} text
 * @param {Area} area
 */
export function write(name, text, area = "localStorage") {
  try {
    if (text === null) window[area].removeItem(PREFIX + name);
    else window[area].setItem(PREFIX + name, text);
    return true;
  } catch {
    return false;
  }
}

/**
 * The same, but what finds no room can be read back in this tab, and is written once there is some.
 * @param {string} name
 * @param {string | null} text
 * @param {Area} area
 */
export function keep(name, text, area = "localStorage") {
  if (write(name, text, area)) waiting[area].delete(name);
  else waiting[area].set(name, text);
}

setInterval(() => {
  for (const area of /** @type {Area[]} */ (Object.keys(waiting))) {
    for (const [name, text] of waiting[area]) keep(name, text, area);
  }
}, RETRY_MS);

/**
 * Calls `listener` when another tab has changed an entry. The name is null if all were cleared.
 * @param {(name: string | null) => void} listener
 */
export const onChange = (listener) =>
  addEventListener("storage", ({ key }) => listener(key === null ? null : key.replace(PREFIX, "")));

/**
 * Null if it is missing or damaged.
 * @param {string} name
 * @param {Area} area
 */
export function readJson(name, area = "localStorage") {
  try {
    return JSON.parse(read(name, area) ?? "null");
  } catch {
    return null;
  }
}

/** @param {string} start */
export function namesStarting(start) {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX + start));
    return keys.map((key) => key.slice(PREFIX.length));
  } catch {
    return [];
  }
}
