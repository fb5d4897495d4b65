// What `doctor` finds, and the cables.

import { useAnswer } from "../lib/api.js";
import { capital } from "../lib/format.js";
import { html, useState } from "../lib/ui.js";
import { Icon } from "../parts/icon.js";
import { Code, Empty, Notice, Prose, Section, Waiting } from "../parts/widgets.js";
import { Timing } from "./timing.js";

/** @import { Diagnosis, Finding, Status } from "../lib/types.js" */

/** @param {{finding: Finding}} props */
const FindingRow = ({ finding: { severity, host, code, message, evidence, fix, commands } }) =>
  html`<li class=${`finding ${severity}`}>
    <${Icon} name=${severity} />
    <div>
      <p><span class="unseen">${capital(severity)}: </span><strong>${host}</strong>: <${Prose} text=${message} /></p>
      ${fix && html`<p class="fix"><b>Fix</b><span><${Prose} text=${fix} /></span></p>`}
      ${commands.map((text) => html`<${Code} text=${text} label=${`Copy the command, to run on ${host}`} />`)}
      <p class="muted">${code}${evidence && ` · ${evidence}`}</p>
    </div>
  </li>`;

/** Its first row is the heading, and a pair without a cable reads `none`. @param {{matrix: string[][]}} props */
function Cables({ matrix: [heading, ...rows] }) {
  const cell = (/** @type {string} */ text) =>
    text === "none"
      ? html`<td><span class="badge error">No cable</span></td>`
      : html`<td>${text === "-" ? "" : text}</td>`;
  return html`<${Section} title="Thunderbolt cables" aside=${html`<span class="muted">Each Mac's port to each other</span>`}>
    <div class="card flush scrolls" tabindex="0">
      <table class="cables">
        <thead><tr><td />${heading.slice(1).map((name) => html`<th>${name}</th>`)}</tr></thead>
        <tbody>${rows.map(([name, ...cells]) => html`<tr><th scope="row">${name}</th>${cells.map(cell)}</tr>`)}</tbody>
      </table>
    </div>
  <//>`;
}

/** @param {{status: Status}} props */
export function HealthView({ status }) {
  const [round, setRound] = useState(0);
  const occasion = JSON.stringify([round, status.nodes.map((node) => node.state), status.problems.length]);
  /** @type {{value?: Diagnosis, error?: string, busy: boolean}} */
  const { value, error, busy } = useAnswer("v1/cluster/doctor", undefined, occasion);
  const again = html`<button type="button" class="button" aria-disabled=${busy} onClick=${() => busy || setRound(round + 1)}>
    ${busy ? "Checking…" : "Check again"}
  </button>`;
  return html`<div class="halves">
    <div class="column">
      <${Section} title="Findings" aside=${again}>
        ${error && html`<${Notice} kind="error" text=${error} />`}
        ${!value && !error && html`<div class="card"><${Waiting} label="Examining every machine…" /></div>`}
        ${
          value &&
          (value.findings.length
            ? html`<ul class="card flush">${value.findings.map((finding) => html`<${FindingRow} finding=${finding} />`)}</ul>`
            : html`<div class="card"><${Empty} icon="check" title="Nothing to fix"><p>Every machine and link passed its checks.</p><//></div>`)
        }
      <//>
    </div>
    <div class="column">
      ${!!value?.cable_matrix.length && html`<${Cables} matrix=${value.cable_matrix} />`}
      <${Timing} status=${status} />
    </div>
  </div>`;
}
