// Where a token's time goes on each rank.

import { capital, count, duration, figure, percent, shortName, sum } from "../lib/format.js";
import { html } from "../lib/ui.js";
import { Bar, Empty, Notice, Section } from "../parts/widgets.js";

/** @import { Instance, Rank, Status } from "../lib/types.js" */

const PARTS = /** @type {const} */ ([
  ["compute_s", "Compute", "var(--model-0)"],
  ["network_s", "Network", "var(--model-1)"],
  ["wait_s", "Waiting", "var(--faint)"],
]);
/** Equal machines differ by less than this. */
const SLOWER = 1.25;

/** @param {Rank} rank */
const totalOf = (rank) => rank.compute_s + rank.network_s + rank.wait_s;

/** Under `expert` each rank has tokens of its own. Otherwise every token passes every rank. @param {Instance} instance */
function tokensOf({ split, ranks }) {
  const counts = ranks.map((rank) => rank.tokens);
  return split === "expert" ? sum(counts) : Math.max(0, ...counts);
}

/** @param {Instance} instance */
function verdictOn({ ranks, stages }) {
  if (ranks.length < 2) return null;
  const [slowest, ...others] = ranks.toSorted((a, b) => b.compute_s - a.compute_s);
  // A pipeline's stages take turns, so one that holds more is not at fault for taking longer.
  const pace = (/** @type {Rank} */ rank) => rank.compute_s / (stages.length > 1 ? rank.bytes || 1 : 1);
  const [laggard, ...rest] = stages.length > 1 ? ranks.toSorted((a, b) => pace(b) - pace(a)) : [slowest, ...others];
  const ratio = pace(laggard) / (sum(rest.map(pace)) / rest.length);
  if (slowest.network_s > slowest.compute_s) {
    const share = percent(slowest.network_s / totalOf(slowest));
    const text = `Even ${slowest.node}, which computes longest, spends ${share} of its time on the network. A faster link or fewer machines would help.`;
    return { kind: "warning", title: "The links set the pace", text };
  }
  if (!Number.isFinite(ratio) || ratio < SLOWER) return { kind: "info", text: "No machine holds the others back." };
  const cost = stages.length > 1 ? "for the same amount of weights" : "and they wait for it in every layer";
  const text = `It computes ${figure(ratio)} times as long as the others, ${cost}.`;
  return { kind: "warning", title: `${laggard.node} is the slow machine`, text };
}

/** @param {{instance: Instance}} props */
function Breakdown({ instance }) {
  const [tokens, verdict] = [tokensOf(instance), verdictOn(instance)];
  const longest = Math.max(...instance.ranks.map(totalOf));
  const row = (/** @type {Rank} */ rank) =>
    html`<tr>
      <th scope="row">${rank.node}</th>
      <td class="chart">
        <${Bar}
          label=${`${duration(totalOf(rank) / tokens)} per token`}
          total=${longest}
          parts=${PARTS.map(([field, , color]) => ({ value: rank[field], color }))}
        />
      </td>
      ${PARTS.map(([field]) => html`<td class="number">${duration(rank[field] / tokens)}</td>`)}
    </tr>`;
  return html`<article class="card stack" aria-label=${instance.model}>
    <div>
      <h3 title=${instance.model}>${shortName(instance.model)}</h3>
      <p class="muted">${capital(instance.shape)} · per token, over ${count(tokens, "token")} of prompts and answers</p>
    </div>
    ${verdict && html`<${Notice} ...${verdict} />`}
    <table class="timing">
      <thead>
        <tr>
          <th>Machine</th>
          <td class="chart" />
          ${PARTS.map(([, name, color]) => html`<th class="number" style=${{ "--color": color }}><i class="dot" />${name}</th>`)}
        </tr>
      </thead>
      <tbody>${instance.ranks.map(row)}</tbody>
    </table>
  </article>`;
}

/** @param {{status: Status}} props */
export function Timing({ status }) {
  const timed = status.instances.filter((instance) => instance.state === "ready" && tokensOf(instance) > 0);
  return html`<${Section} title="Where a token's time goes">
    ${timed.map((instance) => html`<${Breakdown} instance=${instance} />`)}
    ${
      timed.length === 0 &&
      html`<div class="card">
        <${Empty} icon="health" title="Nothing is timed yet">
          <p>After a model's first answer, this shows how long each machine computes, talks and waits.</p>
        <//>
      </div>`
    }
  <//>`;
}
