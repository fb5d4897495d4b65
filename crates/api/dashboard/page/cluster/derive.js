// What the views draw, worked out from the status.

import { count, percent, sum } from "../lib/format.js";

/** @import { Instance, Link, Machine, Rank, Status } from "../lib/types.js" */
/** @typedef {{instance: Instance, rank: Rank, color: string, label: string}} Shard */
/** @typedef {{name: string, total: number, used: number, parts: {value: number, color: string}[]}} Pool */

const COLORS = 6;

/**
 * @param {Status} status
 * @param {Instance} instance
 */
export const colorOf = (status, instance) => `var(--model-${status.instances.indexOf(instance) % COLORS})`;

/**
 * An instance's ranks by stage, each with its share of that stage.
 * @param {Instance} instance
 */
export function stagesOf({ stages, ranks }) {
  let next = 0;
  return stages.map(({ layers: { start, end }, shares }) => {
    const members = ranks.slice(next, next + shares.length);
    next += shares.length;
    return {
      layers: end - start,
      label: end - start === 1 ? `layer ${end}` : end === start ? "no layers" : `layers ${start + 1}–${end}`,
      seats: members.map((rank, index) => ({ rank, share: shares[index] / (sum(shares) || 1) })),
    };
  });
}

/**
 * @param {Status} status
 * @param {Machine} node
 * @returns {Shard[]}
 */
export function shardsOn(status, node) {
  if (node.state === "down") return [];
  const placed = status.instances.filter((instance) => instance.state !== "failed");
  return placed.flatMap((instance) =>
    stagesOf(instance).flatMap(({ seats, label: layers }, _, stages) =>
      seats
        .filter(({ rank }) => rank.node === node.name)
        .map(({ rank, share }) => {
          const whole = instance.split === "expert" ? "the experts" : stages.length > 1 ? layers : "each layer";
          const label = seats.length > 1 ? `${percent(share)} of ${whole}` : stages.length > 1 ? layers : "whole model";
          return { instance, rank, color: colorOf(status, instance), label };
        }),
    ),
  );
}

/** @param {Machine} node */
const gpusInUse = (node) => (node.gpus ?? []).filter((gpu) => !gpu.unused);

/** @param {Machine} node */
export function deviceOf(node) {
  if (!node.worker) return "Routes requests only";
  const names = gpusInUse(node).map((gpu) => gpu.description || gpu.name);
  const counted = (/** @type {string} */ name) => {
    const number = names.filter((other) => other === name).length;
    return number > 1 ? `${number} × ${name}` : name;
  };
  return [...new Set(names)].map(counted).join(", ") || `CPU, ${count(node.threads, "thread")}`;
}

/**
 * A machine's memory, and then that of each GPU with its own, as the models fill them.
 * @param {Machine} node
 * @param {Shard[]} shards
 * @returns {Pool[]}
 */
export function poolsOf(node, shards) {
  /** @type {(name: string, total: number, bytesOf: (rank: Rank) => number) => Pool} */
  const pool = (name, total, bytesOf) => {
    const parts = shards.map(({ rank, color }) => ({ value: bytesOf(rank), color }));
    return { name, total, parts, used: sum(parts.map((part) => part.value)) };
  };
  const gpus = gpusInUse(node).filter((gpu) => !gpu.unified);
  /** @type {(rank: Rank, gpu: string) => number} */
  const onGpu = (rank, gpu) => (rank.device === gpu ? (rank.gpu_bytes ?? 0) : 0);
  const inMemory = (/** @type {Rank} */ rank) => rank.reserved_bytes - sum(gpus.map((gpu) => onGpu(rank, gpu.name)));
  return [
    pool("Memory", node.worker ? node.memory_bytes : 0, inMemory),
    ...gpus.map((gpu) => pool(gpu.name, gpu.offered_bytes ?? 0, (rank) => onGpu(rank, gpu.name))),
  ];
}

/**
 * All of a machine's pools as one.
 * @param {Status} status
 * @param {Machine} node
 */
export function memoryOf(status, node) {
  const pools = poolsOf(node, shardsOn(status, node));
  const parts = pools.flatMap((pool) => pool.parts).filter((part) => part.value > 0);
  return { parts, used: sum(pools.map((pool) => pool.used)), total: sum(pools.map((pool) => pool.total)) };
}

/** @param {string[]} names */
export const pairOf = (...names) => JSON.stringify(names.sort());

/**
 * For each pair of machines, the link that their ranks use, or else the one that ranks would take.
 * @param {Status} status
 */
export function linksOf(status) {
  /** @type {Map<string, Link>} */
  const links = new Map();
  const traffic = trafficOf(status);
  /** An instance may have been asked for a transport that is not the best. */
  const inUse = (/** @type {Link} */ best) => {
    const kinds = traffic.get(pairOf(best.from, best.to))?.ranks.find(({ node }) => node === best.from)?.transports;
    if (!kinds || kinds.includes(best.kind)) return best;
    return (
      status.links.find(({ from, to, kind }) => from === best.from && to === best.to && kinds.includes(kind)) ?? best
    );
  };
  for (const link of status.links.filter((one) => one.preferred).map(inUse)) {
    const known = links.get(pairOf(link.from, link.to));
    if (!known || link.one_way || (known.bytes_per_s === null && !known.one_way && link.bytes_per_s !== null)) {
      links.set(pairOf(link.from, link.to), link);
    }
  }
  return [...links.values()];
}

/**
 * The pairs of machines that a ready instance joins: within a stage, and from one stage to the next.
 * @param {Status} status
 */
export function trafficOf(status) {
  /** @type {Map<string, Instance>} */
  const traffic = new Map();
  const ready = status.instances.filter((instance) => instance.state === "ready");
  for (const instance of ready.sort((a, b) => a.running_requests - b.running_requests)) {
    const stages = stagesOf(instance).map((stage) => stage.seats.map((seat) => seat.rank.node));
    stages.forEach((names, index) => {
      const reached = [...names, ...(stages[index + 1] ?? [])];
      for (const from of names) for (const to of reached) traffic.set(pairOf(from, to), instance);
    });
  }
  return traffic;
}
