// Preact with htm, and state that outlives a view.

import { useLayoutEffect, useState } from "../vendor/hooks.js";
import htm from "../vendor/htm.js";
import { h } from "../vendor/preact.js";

export { useEffect, useLayoutEffect, useMemo, useRef, useState } from "../vendor/hooks.js";
export const html = htm.bind(h);

/** @template {object} T */
export class Store {
  /** @param {T} state */
  constructor(state) {
    this.state = state;
    /** @type {Set<(state: T) => void>} */
    this.listeners = new Set();
  }

  /** @param {Partial<T>} changes */
  set(changes) {
    this.state = { ...this.state, ...changes };
    for (const listener of this.listeners) listener(this.state);
  }
}

/**
 * Renders the component again whenever the store changes.
 * @template {object} T
 * @param {Store<T>} store
 */
export function useStore(store) {
  const [, notify] = useState(store.state);
  useLayoutEffect(() => {
    store.listeners.add(notify);
    return () => store.listeners.delete(notify);
  }, [store]);
  return store.state;
}

/** @param {(string | false | null | undefined)[]} names */
export const classes = (...names) => names.filter(Boolean).join(" ");

/** @param {Event} event */
export const typed = (event) => /** @type {HTMLInputElement} */ (event.currentTarget).value;

/** @param {() => void} action */
export const onSubmit = (action) => (/** @type {Event} */ event) => {
  event.preventDefault();
  action();
};
