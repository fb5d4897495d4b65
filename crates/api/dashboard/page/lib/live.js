// The cluster's status, asked for once a second while the page is in view. A stream would hold one of the six
// connections that a browser allows all its tabs together.

import { ApiError, ask, messageOf } from "./api.js";
import { Store } from "./ui.js";

/** @import { Status } from "./types.js" */
/** @typedef {{time: number, status: Status}} Sample */

const PERIOD_MS = 1000;
const DEADLINE_MS = 10_000;
/** Runners report about once a second, so rates over a shorter time would jump. */
const WINDOW_MS = 4000;

export const live = new Store({
  connection: /** @type {"connecting" | "live" | "lost" | "locked"} */ ("connecting"),
  error: "",
  /** The newest last. They stay while the connection is lost. */
  samples: /** @type {Sample[]} */ ([]),
});

let turn = 0;
let timer = 0;

/** Asks at once, and from then on at every period. */
export async function refresh() {
  const own = ++turn;
  clearTimeout(timer);
  try {
    const status = await ask("v1/cluster", undefined, AbortSignal.timeout(DEADLINE_MS));
    if (own !== turn) return;
    const time = performance.now();
    const recent = live.state.samples.filter((sample) => time - sample.time < WINDOW_MS);
    live.set({ connection: "live", samples: [...recent, { time, status }] });
  } catch (error) {
    if (own !== turn) return;
    const isLocked = error instanceof ApiError && error.status === 401;
    live.set({ connection: isLocked ? "locked" : "lost", error: messageOf(error) });
    if (isLocked) return;
  }
  if (!document.hidden) timer = setTimeout(refresh, PERIOD_MS);
}

document.addEventListener("visibilitychange", () => document.hidden || refresh());

/**
 * The share of the last few seconds that a node's ranks spent computing.
 * @param {string} node
 */
export function loadOf(node) {
  const { samples } = live.state;
  const [first, last] = [samples[0], samples[samples.length - 1]];
  if (!first || last.time - first.time < PERIOD_MS / 2) return 0;
  const ranksIn = (/** @type {Sample} */ { status }) =>
    status.instances.flatMap((instance) => instance.ranks).filter((rank) => rank.node === node);
  const earlier = new Map(ranksIn(first).map((rank) => [rank.pid, rank.compute_s]));
  let seconds = 0;
  for (const rank of ranksIn(last)) seconds += Math.max(0, rank.compute_s - (earlier.get(rank.pid) ?? rank.compute_s));
  return Math.min(1, (seconds * 1000) / (last.time - first.time));
}

/**
 * Changes when the machines or the memory in use do, and so when plans and lists of files may have.
 * @param {Status} status
 */
export const occasionOf = ({ nodes, instances, downloads, pending_removals }) =>
  JSON.stringify([
    nodes.map((node) => [node.id, node.state, node.bytes_per_s === null]),
    instances.map((instance) => [instance.id, instance.state]),
    downloads.map((download) => [download.node, download.model]),
    pending_removals,
  ]);
