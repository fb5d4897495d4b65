// What changes the cluster. A failure stays in view until it is dismissed.

import { ApiError, ask, messageOf, send } from "./api.js";
import { live, refresh } from "./live.js";
import { Store } from "./ui.js";

/** @import { Options } from "./types.js" */

export const actions = new Store({
  failures: /** @type {{title: string, message: string}[]} */ ([]),
  /** Models whose launch has not been answered. */
  launching: /** @type {string[]} */ ([]),
  /** Counts the changes, since the status does not show those of files. */
  changes: 0,
});

/**
 * @param {string} title
 * @param {Promise<unknown>} request
 * @param {(error: unknown) => boolean} isKnown Whether the user needs no word of this failure.
 */
async function attempt(title, request, isKnown = () => false) {
  const others = () => actions.state.failures.filter((failure) => failure.title !== title);
  actions.set({ failures: others() });
  try {
    await request;
    await refresh();
  } catch (error) {
    await refresh();
    if (!isKnown(error)) actions.set({ failures: [...others(), { title, message: messageOf(error) }] });
  }
  actions.set({ changes: actions.state.changes + 1 });
}

/** @param {string} model */
function endLaunch(model) {
  actions.set({ launching: actions.state.launching.filter((name) => name !== model) });
}

/**
 * It has no deadline, since it lasts as long as the download. The node bounds each part of that.
 * @param {string} model
 * @param {Options} options
 */
export async function launch(model, options) {
  actions.set({ launching: [...actions.state.launching, model] });
  const isKnown = (/** @type {unknown} */ error) => {
    const instance = live.state.samples.at(-1)?.status.instances.find((one) => one.model === model);
    const isShown = error instanceof ApiError && instance?.error === error.message;
    return isShown || !actions.state.launching.includes(model);
  };
  await attempt(`${model} did not launch`, send("v1/cluster/load", { body: { model, ...options } }), isKnown);
  endLaunch(model);
}

/** @param {string} model */
export function unload(model) {
  endLaunch(model);
  return attempt(`${model} was not unloaded`, ask("v1/cluster/unload", { model }));
}

/** @param {string} model */
export function cancelDownload(model) {
  endLaunch(model);
  return attempt(`The download of ${model} was not cancelled`, ask("v1/cluster/cancel", { model }));
}

/** @param {string} model */
export const download = (model) =>
  attempt(`${model} was not downloaded`, ask("v1/cluster/pull", { model, background: true }));

/** @param {string} model */
export const remove = (model) => attempt(`${model} was not deleted`, ask("v1/cluster/remove", { model }));
