// What the cluster has of a model.

import { isSameModel } from "../lib/actions.js";
import { count, size } from "../lib/format.js";

/** @import { StoredModel } from "../lib/types.js" */

const MOST_NAMES = 3;
/** By `location`. @type {Record<string, string>} */
const PROGRAMS = { ollama: "Ollama", lm_studio: "LM Studio", llama_cpp: "llama.cpp", exo: "exo" };

/** @param {StoredModel} model */
export function whereabouts({ copies }) {
  const holders = (/** @type {string} */ extent) => {
    const names = [...new Set(copies.filter((copy) => copy.extent === extent).map((copy) => copy.node))];
    return names.length > MOST_NAMES ? count(names.length, "machine") : names.join(", ");
  };
  const [whole, shard, partial] = ["whole", "shard", "partial"].map(holders);
  const program = copies.map(({ location }) => PROGRAMS[location]).find(Boolean);
  const folder = program ? `, from ${program}` : "";
  return whole ? `On ${whole}${folder}` : shard ? `Shards on ${shard}` : `Partly downloaded on ${partial}`;
}

/** @param {StoredModel} model */
export function sizes({ bytes, held_bytes }) {
  const [inMemory, onDisk] = [size(held_bytes ?? bytes), size(bytes)];
  return inMemory === onDisk ? onDisk : `${inMemory} in memory, ${onDisk} on disk`;
}

/** @param {string} name */
const untagged = (name) => name.replace(/:[^:/]*$/, "");

/**
 * A checkpoint is listed without the tag that quantizes it as it loads, and the only GGUF variant may be named without its own.
 * @param {StoredModel[]} stored
 * @param {string} model
 */
export function filesOf(stored, model) {
  const variants = stored.filter(({ name }) => isSameModel(untagged(name), model));
  const named = (/** @type {string} */ wanted) =>
    stored.find(({ name, short_names }) => [name, ...short_names].some((one) => isSameModel(one, wanted)));
  return named(model) ?? named(untagged(model)) ?? (variants.length === 1 ? variants[0] : undefined);
}
