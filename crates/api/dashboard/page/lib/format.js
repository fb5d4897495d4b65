// Figures in the units of the command line.

/** Up to three digits. @param {number} value */
export const figure = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

/**
 * @param {number} value
 * @param {number} step
 * @param {string[]} units
 */
function scaled(value, step, units) {
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log(value) / Math.log(step)) || 0));
  return `${figure(value / step ** power)}\u00a0${units[power]}`;
}

/** @param {number} bytes */
export const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);

/** @param {number} bytesPerSecond */
export const rate = (bytesPerSecond) => scaled(bytesPerSecond, 1000, ["B/s", "kB/s", "MB/s", "GB/s", "TB/s"]);

/** @param {number} seconds */
export function duration(seconds) {
  return seconds < 60 ? scaled(seconds * 1e6, 1000, ["µs", "ms", "s"]) : scaled(seconds / 60, 60, ["min", "h"]);
}

/** @param {number} share */
export const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`);

/**
 * @param {number} number
 * @param {string} noun
 */
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number[]} values */
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** A model's name without its publisher or folder. @param {string} model */
export const shortName = (model) => model.split("/").findLast(Boolean) ?? model;

/** @param {string} text */
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const TRANSPORTS = { shm: "Shared memory", tcp: "TCP", rdma: "RDMA" };
