import { count, rate, size, sum, TRANSPORTS } from "../lib/format.js";
import { html, useState } from "../lib/ui.js";
import { Notice } from "../parts/widgets.js";
import { linksOf, memoryOf } from "./derive.js";
import { Instances } from "./instances.js";
import { Links, Machines } from "./machines.js";
import { ClusterMap } from "./map.js";

/** @import { Status } from "../lib/types.js" */

/** @param {{status: Status}} props */
function Totals({ status }) {
  const up = status.nodes.filter((node) => node.state === "up");
  const memories = up.map((node) => memoryOf(status, node));
  const down = status.nodes.length - up.length;
  const reads = sum(up.map((node) => node.bytes_per_s ?? 0));
  const totals = [
    ["Machines", up.length, down ? html`up, <span class="fault">${down} down</span>` : "up"],
    ["Memory", size(sum(memories.map((one) => one.used))), `of ${size(sum(memories.map((one) => one.total)))}`],
    ["Memory speed", reads ? rate(reads) : "–", up.length > 1 && "in sum"],
    ["Requests", sum(status.instances.map((one) => one.running_requests)), "running"],
  ];
  return html`<dl class="totals">
    ${totals.map(([name, value, rest]) => html`<div><dt>${name}</dt><dd><b>${value}</b> ${rest}</dd></div>`)}
  </dl>`;
}

/** @param {{status: Status}} props */
function Legend({ status }) {
  if (status.nodes.length === 1) {
    return html`<p class="legend">
      <span>One machine so far. A second adds its memory and its speed.</span>
      <a class="button" href="#/connect">Add a machine</a>
    </p>`;
  }
  const kinds = [...new Set(linksOf(status).map((link) => link.kind))];
  return html`<p class="legend">
    <span>Rings show memory by model</span>
    ${kinds.map((kind) => html`<span><svg class=${`wire ${kind}`} aria-hidden="true"><path d="M1 4h22" /></svg>${TRANSPORTS[kind]}</span>`)}
  </p>`;
}

/** @param {{status: Status}} props */
export function ClusterView({ status }) {
  const [name, onChoose] = useState(/** @type {string | null} */ (null));
  const chosen = status.nodes.some((node) => node.name === name) ? name : null;
  const [problem, ...others] = status.problems;
  return html`
    ${
      problem &&
      html`<${Notice} kind="warning" text=${`${problem.node} cannot use ${problem.address}: ${problem.error}`}>
        <a href="#/health">${others.length ? count(others.length, "more problem") : "Health"}</a>
      <//>`
    }
    <div class="overview">
      <section class="card flush stage" aria-label="Map">
        <${Totals} status=${status} />
        <${ClusterMap} ...${{ status, chosen, onChoose }} />
        <${Legend} status=${status} />
      </section>
      <${Instances} status=${status} />
    </div>
    <${Machines} ...${{ status, chosen }} />
    <${Links} ...${{ status, chosen, onChoose }} />
  `;
}
