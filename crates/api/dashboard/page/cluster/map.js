// The machines as rings that fill with models, joined by their links.

import { duration, percent, rate, shortName, size, TRANSPORTS } from "../lib/format.js";
import { loadOf } from "../lib/live.js";
import { classes, html, useLayoutEffect, useRef, useState } from "../lib/ui.js";
import { colorOf, deviceOf, linksOf, memoryOf, pairOf, shardsOn, trafficOf } from "./derive.js";
import { arrange, route } from "./geometry.js";

/** @import { Link, Machine, Status } from "../lib/types.js" */
/** @import { Layout, Spot } from "./geometry.js" */

/** In hundredths of the ring, so that a small model can be seen. */
const SHORTEST_ARC = 2;
const MOST_CHIPS = 2;

function useWidth() {
  const element = useRef(/** @type {HTMLElement | null} */ (null));
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const measure = () => setWidth(element.current?.clientWidth ?? 0);
    const observer = new ResizeObserver(measure);
    if (element.current) observer.observe(element.current);
    measure();
    return () => observer.disconnect();
  }, []);
  return { element, width };
}

/** @param {{total: number, parts: {value: number, color: string}[]}} props */
function Ring({ total, parts }) {
  let start = 0;
  const arcs = parts.map(({ value, color }) => {
    const length = Math.max(SHORTEST_ARC, Math.min(100, (100 * value) / total));
    const style = { stroke: color, strokeDasharray: `${length - 0.6} 100`, strokeDashoffset: `${-start}` };
    start += length;
    return html`<circle class="arc" cx="50" cy="50" r="44" pathLength="100" style=${style} />`;
  });
  return html`<svg viewBox="0 0 100 100" aria-hidden="true"><circle class="track" cx="50" cy="50" r="44" />${arcs}</svg>`;
}

/** @param {{status: Status, node: Machine, spot: Spot, layout: Layout, isChosen: boolean, onChoose: () => void}} props */
function Orb({ status, node, spot, layout, isChosen, onChoose }) {
  const [memory, shards, isDown] = [memoryOf(status, node), shardsOn(status, node), node.state === "down"];
  const filled = memory.total ? percent(memory.used / memory.total) : "–";
  const summary = isDown ? "down" : `${size(memory.used)} of ${size(memory.total)} in use`;
  const style = {
    left: `${spot.x}px`,
    top: `${spot.y}px`,
    "--room": `${spot.room}px`,
    "--glow": shards[0]?.color ?? "transparent",
    "--load": isDown ? 0 : loadOf(node.name),
  };
  const shown = shards.slice(0, shards.length > MOST_CHIPS ? MOST_CHIPS - 1 : MOST_CHIPS);
  return html`<div class=${classes("spot", spot.side, isDown && "down")} style=${style}>
    <button type="button" class="orb" aria-label=${`${node.name}, ${summary}`} aria-pressed=${isChosen} onClick=${onChoose}>
      <${Ring} ...${memory} />
      <b>${isDown ? "down" : filled}</b>
      ${layout.orb > 100 && !isDown && html`<small>of ${size(memory.total)}</small>`}
    </button>
    <div class="caption">
      <strong title=${node.name}>${node.name}</strong>
      <span>${isDown ? "Not answering" : layout.isRoomy ? deviceOf(node) : size(memory.total)}</span>
      ${
        layout.isRoomy &&
        shown.map(
          ({ instance, color, label }) =>
            html`<span class="chip" style=${{ "--color": color }} title=${shortName(instance.model)}>${label}</span>`,
        )
      }
      ${layout.isRoomy && shown.length < shards.length && html`<span>and ${shards.length - shown.length} more</span>`}
    </div>
  </div>`;
}

/** @param {{link: Link, at: {x: number, y: number}}} props */
const LinkLabel = ({ link, at }) =>
  html`<div class=${classes("link-label", link.one_way && "one-way")} style=${{ left: `${at.x}px`, top: `${at.y}px` }}>
    <b>${TRANSPORTS[link.kind]}${link.one_way && ", one way"}</b>
    <span>${duration(link.latency_us / 1e6)}</span>
    ${link.bytes_per_s !== null && html`<span>${rate(link.bytes_per_s)}</span>`}
  </div>`;

/** @param {{status: Status, chosen: string | null, onChoose: (name: string | null) => void}} props */
export function ClusterMap({ status, chosen, onChoose }) {
  const { element, width } = useWidth();
  const layout = arrange(status.nodes.length, width || 800);
  const traffic = trafficOf(status);
  const spotOf = (/** @type {string} */ name) =>
    layout.spots[status.nodes.findIndex((node) => node.name === name && node.state === "up")];
  const wires = linksOf(status)
    .filter((link) => spotOf(link.from) && spotOf(link.to))
    .map((link) => ({ link, ...route(layout, width, spotOf(link.from), spotOf(link.to)) }));

  const wire = (/** @type {(typeof wires)[number]} */ { link, path }) => {
    const instance = traffic.get(pairOf(link.from, link.to));
    const focus = chosen !== null && ([link.from, link.to].includes(chosen) ? "near" : "far");
    return html`<g
      key=${pairOf(link.from, link.to)}
      class=${classes("wire", link.kind, instance && "used", link.one_way && "one-way", focus)}
      style=${{ "--color": instance ? colorOf(status, instance) : "" }}
    >
      <path d=${path} />
      ${!!instance?.running_requests && html`<path class="flow" d=${path} />`}
    </g>`;
  };
  return html`<div
    ref=${element}
    class=${classes("map", layout.isRoomy ? "roomy" : "dense")}
    style=${{ height: `${layout.height}px`, "--orb": `${layout.orb}px` }}
  >
    <svg class="wires" aria-hidden="true">${wires.map(wire)}</svg>
    ${layout.isRoomy && wires.map(({ link, label }) => html`<${LinkLabel} link=${link} at=${label} />`)}
    ${status.nodes.map(
      (node, index) =>
        html`<${Orb}
          key=${node.id}
          ...${{ status, node, layout }}
          spot=${layout.spots[index]}
          isChosen=${node.name === chosen}
          onChoose=${() => onChoose(node.name === chosen ? null : node.name)}
        />`,
    )}
  </div>`;
}
