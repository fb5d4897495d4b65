// The browser's storage, which may be full or forbidden.

const PREFIX = "pyrosome.";

/** @typedef {"localStorage" | "sessionStorage"} Area */

/**
 * @param {string} name
 * @param {Area} area
 */
export function read(name, area = "localStorage") {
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
 * Null if it is missing or damaged.
 * @param {string} name
 */
export function readJson(name) {
  try {
    return JSON.parse(read(name) ?? "null");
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
