// What changes the cluster. A failure stays in view until it is dismissed, or is no longer true.

import { ask, messageOf } from "./api.js";
import { live, refresh } from "./live.js";
import { Store } from "./ui.js";

/** @import { Options, Status } from "./types.js" */
/** @typedef {{model: string, title: string, message: string, isOver: (status: Status) => boolean}} Failure */

export const actions = new Store({
  failures: /** @type {Failure[]} */ ([]),
  /** Models whose launch has not been answered. */
  launching: /** @type {string[]} */ ([]),
  /** Counts the changes, since the status does not show those of files. */
  changes: 0,
});

live.listeners.add(({ samples }) => {
  const [status, { failures }] = [samples.at(-1)?.status, actions.state];
  const left = failures.filter(({ isOver }) => !status || !isOver(status));
  if (left.length < failures.length) actions.set({ failures: left });
});

/**
 * @param {string} route
 * @param {{model: string} & Record<string, unknown>} body
 * @param {string} title Of its failure.
 * @param {Failure["isOver"]} isOver Whether what was wanted has come about after all.
 */
async function attempt(route, body, title, isOver = () => false) {
  const { model } = body;
  const others = () => actions.state.failures.filter((failure) => failure.model !== model);
  actions.set({ failures: others() });
  await ask(`v1/cluster/${route}`, body).catch((error) =>
    actions.set({ failures: [...others(), { model, title, message: messageOf(error), isOver }] }),
  );
  await refresh();
  actions.set({ changes: actions.state.changes + 1 });
}

/** @type {(a: string, b: string) => boolean} */
export const isSameModel = (a, b) => a.toLowerCase() === b.toLowerCase();

/** @type {(list: {model: string}[], model: string) => boolean} */
const has = (list, model) => list.some((one) => isSameModel(one.model, model));

/**
 * It is answered once the cluster has taken the launch over, which then shows in the status.
 * @param {string} model
 * @param {Options} options
 */
export async function launch(model, options) {
  actions.set({ launching: [...actions.state.launching, model] });
  const isOver = (/** @type {Status} */ { instances }) =>
    has(
      instances.filter(({ state }) => state !== "failed"),
      model,
    );
  await attempt("load", { model, ...options, background: true }, `${model} did not launch`, isOver);
  actions.set({ launching: actions.state.launching.filter((name) => name !== model) });
}

/** @param {string} model */
export const unload = (model) =>
  attempt("unload", { model }, `${model} was not unloaded`, ({ instances }) => !has(instances, model));

/** @param {string} model */
export const cancelDownload = (model) =>
  attempt("cancel", { model }, `The download of ${model} was not cancelled`, ({ downloads }) => !has(downloads, model));

/** @param {string} model */
export const download = (model) =>
  attempt("pull", { model, background: true }, `${model} was not downloaded`, ({ downloads }) => has(downloads, model));

/** @param {string} model */
export const remove = (model) => attempt("remove", { model }, `${model} was not deleted`);
