// The planner's ranking, and what it refuses.

import { memoryOf } from "../cluster/derive.js";
import { capital, count, figure, size } from "../lib/format.js";
import { html, useState } from "../lib/ui.js";
import { Bar, Prose } from "../parts/widgets.js";

/** @import { Plan, Preview, Status } from "../lib/types.js" */

const FIRST_ROWS = 4;

/** @param {Plan} plan */
export const namesOf = (plan) => [...new Set(plan.nodes.map((node) => node.name))];

/** @param {Plan} plan */
export const identityOf = (plan) => JSON.stringify([plan.shape, namesOf(plan).sort()]);

/** @param {{status: Status, plan: Plan, isBest: boolean, isChosen: boolean, onChoose: () => void}} props */
function PlanRow({ status, plan, isBest, isChosen, onChoose }) {
  const need = (/** @type {Plan["nodes"][number]} */ { name, bytes, device }) => {
    const node = status.nodes.find((one) => one.name === name && one.state === "up");
    const { used, total } = node ? memoryOf(status, node) : { used: 0, total: bytes };
    const parts = [
      { value: used, color: "var(--faint)" },
      { value: bytes, color: "var(--accent)" },
    ];
    return html`<span class="gauge">
      <span class="spread"><span>${name}${device && device !== "CPU" && ` · ${device}`}</span><span>${size(bytes)}</span></span>
      <${Bar} label=${`${size(bytes)} of ${size(total)}`} total=${total} parts=${parts} />
    </span>`;
  };
  return html`<label class="plan">
    <input type="radio" name="plan" checked=${isChosen} onChange=${onChoose} />
    <span class="what">
      <strong>${capital(plan.shape)}</strong>${isBest && html`<span class="badge good">Best</span>`}
      <small>Prefill ${figure(plan.prefill_tokens_per_s)} tokens/s · ${count(plan.context, "token")} of context</small>
    </span>
    <span class="speed"><b>${figure(plan.decode_tokens_per_s)}</b> tokens/s</span>
    <span class="needs">${plan.nodes.map(need)}</span>
  </label>`;
}

/** The nearest miss comes first. @param {{rejected: Preview["rejected"]}} props */
export function Refusals({ rejected }) {
  const row = (/** @type {Preview["rejected"][number]} */ { split, nodes, reason }) => {
    const where = nodes.length ? ` on ${nodes.join(", ")}` : "";
    const what = nodes.length === 1 ? nodes[0] : (split === "auto" ? "Any split" : capital(split)) + where;
    return html`<li><strong>${what}</strong><span><${Prose} text=${reason} /></span></li>`;
  };
  const rest = rejected.slice(FIRST_ROWS);
  return html`<section class="refusals" aria-label="Unavailable">
    <h3>Unavailable</h3>
    <ul>${rejected.slice(0, FIRST_ROWS).map(row)}</ul>
    ${rest.length > 0 && html`<details><summary>${rest.length} more</summary><ul>${rest.map(row)}</ul></details>`}
  </section>`;
}

/** @param {{status: Status, plans: Plan[], chosen: Plan, onChoose: (identity: string) => void}} props */
export function Plans({ status, plans, chosen, onChoose }) {
  const [showsAll, setShowsAll] = useState(false);
  const isChosen = (/** @type {Plan} */ plan) => identityOf(plan) === identityOf(chosen);
  const shown = plans.filter((plan, index) => showsAll || index < FIRST_ROWS || isChosen(plan));
  return html`<fieldset class="plans">
    <legend>Plans, with predicted speeds</legend>
    ${shown.map(
      (plan) =>
        html`<${PlanRow}
          key=${identityOf(plan)}
          status=${status}
          plan=${isChosen(plan) ? chosen : plan}
          isBest=${plan === plans[0]}
          isChosen=${isChosen(plan)}
          onChoose=${() => onChoose(identityOf(plan))}
        />`,
    )}
    ${
      plans.length > FIRST_ROWS &&
      html`<button type="button" class="button" onClick=${() => setShowsAll(!showsAll)}>
        ${showsAll ? "Show fewer" : `Show all ${plans.length} plans`}
      </button>`
    }
  </fieldset>`;
}
