// The figures behind the map: a card for each machine, and a row for each link.

import { duration, percent, rate, shortName, size, TRANSPORTS } from "../lib/format.js";
import { loadOf } from "../lib/live.js";
import { addressOf } from "../lib/route.js";
import { classes, html, typed } from "../lib/ui.js";
import { Bar, Prose, Section } from "../parts/widgets.js";
import { deviceOf, linksOf, poolsOf, shardsOn } from "./derive.js";

/** @import { Link, Machine, Status } from "../lib/types.js" */

/** With more links than this, the table shows one machine's at a time. */
const MOST_ROWS = 15;

/** @param {{name: string, text: string, total: number, parts: object[]}} props */
const Gauge = ({ name, text, total, parts }) =>
  html`<div class="gauge">
    <div class="spread"><span>${name}</span><span>${text}</span></div>
    <${Bar} label=${`${name}: ${text}`} total=${total} parts=${parts} />
  </div>`;

/** @param {{status: Status, node: Machine}} props */
function Usage({ status, node }) {
  const [shards, load] = [shardsOn(status, node), loadOf(node.name)];
  return html`
    ${poolsOf(node, shards).map((pool) => html`<${Gauge} ...${pool} text=${`${size(pool.used)} of ${size(pool.total)}`} />`)}
    <${Gauge} name="Load" text=${percent(load)} total=${1} parts=${[{ value: load, color: "var(--muted)" }]} />
    ${shards.map(
      ({ instance, color, label }) =>
        html`<div class="spread shard" style=${{ "--color": color }}>
          <span title=${instance.model}><i class="dot" />${shortName(instance.model)}</span><span>${label}</span>
        </div>`,
    )}
  `;
}

/** What a machine that is down has left undone. @param {{status: Status, node: Machine}} props */
function Unfinished({ status, node: { name } }) {
  const isTakenOver = (/** @type {string} */ model) => status.instances.some((one) => one.model === model);
  const downloads = status.stopped_downloads.filter((one) => one.node === name && !isTakenOver(one.model));
  const removals = status.pending_removals.filter((one) => one.node === name);
  return html`
    ${downloads.map(
      ({ model, done_bytes, total_bytes }) =>
        html`<p class="muted">
          Its download of <a href=${addressOf("models", model)}>${shortName(model)}</a> stopped at ${percent(done_bytes / (total_bytes || 1))}
        </p>`,
    )}
    ${removals.map(({ model }) => html`<p class="muted">Deletes ${shortName(model)} when it returns</p>`)}
  `;
}

/** @param {{status: Status, chosen: string | null}} props */
export const Machines = ({ status, chosen }) =>
  html`<${Section} title="Machines" aside=${html`<a href="#/connect">Add a machine</a>`}>
    <div class="machines">
      ${status.nodes.map((node) => {
        const isUp = node.state === "up";
        const speed = node.bytes_per_s === null ? "" : ` · reads ${rate(node.bytes_per_s)}`;
        return html`<article key=${node.id} class=${classes("card", "machine", node.name === chosen && "chosen")} aria-label=${node.name}>
          <div class="spread">
            <h3 title=${node.address}>${node.name}</h3>
            <span class=${`badge ${isUp ? "good" : "error"}`}>${isUp ? "Up" : "Down"}</span>
          </div>
          <p class="muted" title=${node.kernels}>${isUp ? deviceOf(node) + speed : `Last seen at ${node.address}`}</p>
          ${!isUp && html`<${Unfinished} ...${{ status, node }} />`}
          ${isUp && node.worker && html`<${Usage} ...${{ status, node }} />`}
        </article>`;
      })}
    </div>
  <//>`;

/** @param {{link: Link}} props */
function LinkRow({ link }) {
  const { from, to, kind, one_way, no_rdma, latency_us, bytes_per_s } = link;
  const remark = one_way ? `${to} cannot reach ${from}, so no model spans the two` : kind === "tcp" && no_rdma;
  return html`<tr>
    <th scope="row">${from} <span class="muted">and</span> ${to}${remark && html`<small><${Prose} text=${remark} /></small>`}</th>
    <td>${TRANSPORTS[kind]}${link.interface && html` <span class="muted">${link.interface}</span>`}</td>
    <td class="number">${duration(latency_us / 1e6)}</td>
    <td class="number">${bytes_per_s === null ? html`<span class="muted">not measured</span>` : rate(bytes_per_s)}</td>
  </tr>`;
}

/** @param {{status: Status, chosen: string | null, onChoose: (name: string | null) => void}} props */
export function Links({ status, chosen, onChoose }) {
  const links = linksOf(status);
  if (links.length === 0) return null;
  const isLong = links.length > MOST_ROWS;
  const shown = chosen ?? (isLong ? links[0].from : null);
  const rows = links.filter((link) => shown === null || [link.from, link.to].includes(shown));
  const filter = html`<select aria-label="Links of" value=${shown ?? ""} onChange=${(/** @type {Event} */ event) => onChoose(typed(event) || null)}>
    ${!isLong && html`<option value="">All machines</option>`}
    ${status.nodes.map(({ name }) => html`<option value=${name}>${name}</option>`)}
  </select>`;
  return html`<${Section} title="Links" aside=${status.nodes.length > 2 && filter}>
    <div class="card flush">
      <table>
        <thead><tr><th>Between</th><th>Transport</th><th class="number">Latency</th><th class="number">Bandwidth</th></tr></thead>
        <tbody>
          ${rows.map((link) => html`<${LinkRow} link=${link} />`)}
          ${rows.length === 0 && html`<tr><td colspan="4" class="muted">${shown} has no link.</td></tr>`}
        </tbody>
      </table>
    </div>
  <//>`;
}
