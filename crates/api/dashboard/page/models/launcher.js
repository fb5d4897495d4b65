// The ways to place one model, and launching the chosen one.

import { chatWith } from "../chat/state.js";
import { memoryOf } from "../cluster/derive.js";
import { launch, unload } from "../lib/actions.js";
import { useAnswer } from "../lib/api.js";
import { capital, count, figure, size } from "../lib/format.js";
import { occasionOf } from "../lib/live.js";
import { go } from "../lib/route.js";
import { html, onSubmit, typed, useState } from "../lib/ui.js";
import { Bar, Notice, Prose, Waiting } from "../parts/widgets.js";

/** @import { Options, Plan, Preview, Status } from "../lib/types.js" */

const FIRST_ROWS = 4;
const CHOICES = /** @type {const} */ ([
  ["split", "Split", ["tensor", "pipeline", "expert"]],
  ["transport", "Transport", ["rdma", "tcp", "shm"]],
  ["kv_type", "KV cache", ["f16", "q8_0", "f32"]],
]);

/** @param {Plan} plan */
const namesOf = (plan) => [...new Set(plan.nodes.map((node) => node.name))];

/** @param {Plan} plan */
const identityOf = (plan) => JSON.stringify([plan.shape, namesOf(plan).sort()]);

/**
 * What asks for this plan and no other. A pipeline of tensor groups has no split of its own.
 * @param {Plan} plan
 * @param {Options} options
 */
const pinning = (plan, options) => ({
  ...options,
  on: namesOf(plan),
  split: plan.shape.includes("stages") ? "auto" : plan.split,
});

/** @param {{options: Options, onChange: (options: Options) => void}} props */
function OptionFields({ options, onChange }) {
  const choose = (/** @type {keyof Options} */ field) => (/** @type {Event} */ event) => {
    const text = typed(event);
    onChange({ ...options, [field]: text === "" ? undefined : field === "context" ? Number(text) : text });
  };
  return html`<div class="options">
    ${CHOICES.map(
      ([field, label, words]) =>
        html`<label class="field">
          ${label}
          <select value=${options[field] ?? ""} onChange=${choose(field)}>
            <option value="">auto</option>
            ${words.map((word) => html`<option>${word}</option>`)}
          </select>
        </label>`,
    )}
    <label class="field">Context<input type="number" min="1" placeholder="auto" onChange=${choose("context")} /></label>
  </div>`;
}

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

/** @param {{rejected: Preview["rejected"]}} props */
const Refusals = ({ rejected }) =>
  html`<section class="refusals" aria-label="Unavailable">
    <h3>Unavailable</h3>
    <ul>
      ${rejected.map(({ split, nodes, reason }) => {
        const where = nodes.length ? ` on ${nodes.join(", ")}` : "";
        const what = nodes.length === 1 ? nodes[0] : (split === "auto" ? "Any split" : capital(split)) + where;
        return html`<li><strong>${what}</strong><span><${Prose} text=${reason} /></span></li>`;
      })}
    </ul>
  </section>`;

/** @param {{status: Status, model: string, options: Options, preview: Preview}} props */
function Plans({ status, model, options, preview: { plans } }) {
  const [choice, setChoice] = useState("");
  const [showsAll, setShowsAll] = useState(false);
  const chosen = plans.find((plan) => identityOf(plan) === choice) ?? plans[0];
  // The best plan is left to the planner, which may then move the model when machines join.
  const wanted = chosen === plans[0] ? options : pinning(chosen, options);
  // Naming a split can change its shares, so the row shows the plan that would really start.
  /** @type {{value?: Preview, error?: string, busy: boolean}} */
  const check = useAnswer(chosen === plans[0] ? null : "v1/cluster/plan", { model, ...wanted });
  const exact = check.value?.plans[0];
  const isSwapped = check.value && (!exact || identityOf(exact) !== identityOf(chosen));
  const swap = exact ? `On these machines the planner takes ${exact.shape}.` : check.value?.rejected[0]?.reason;
  const shown = plans.filter((plan, index) => showsAll || index < FIRST_ROWS || plan === chosen);

  const start = () => {
    if (check.busy || isSwapped) return;
    launch(model, wanted);
    go("cluster");
  };
  return html`<form class="stack" onSubmit=${onSubmit(start)}>
    <fieldset class="plans">
      <legend>Plans, with predicted speeds</legend>
      ${shown.map(
        (plan) =>
          html`<${PlanRow}
            key=${identityOf(plan)}
            status=${status}
            plan=${plan === chosen && exact && !isSwapped ? exact : plan}
            isBest=${plan === plans[0]}
            isChosen=${plan === chosen}
            onChoose=${() => setChoice(identityOf(plan))}
          />`,
      )}
    </fieldset>
    ${(isSwapped || check.error) && html`<${Notice} kind="warning" title="This plan cannot be asked for" text=${check.error ?? swap} />`}
    <div class="buttons">
      <button type="submit" class="button primary" disabled=${check.busy || isSwapped}>Launch</button>
      ${
        plans.length > FIRST_ROWS &&
        html`<button type="button" class="button" onClick=${() => setShowsAll(!showsAll)}>
          ${showsAll ? "Show fewer" : `Show all ${plans.length} plans`}
        </button>`
      }
    </div>
  </form>`;
}

/** @param {{status: Status, model: string}} props */
export function Launcher({ status, model }) {
  const [options, setOptions] = useState(/** @type {Options} */ ({}));
  const instance = status.instances.find((one) => one.model === model && one.state !== "failed");
  /** @type {{value?: Preview, error?: string}} */
  const { value: preview, error } = useAnswer(
    instance ? null : "v1/cluster/plan",
    { model, ...options },
    occasionOf(status),
  );
  if (instance) {
    return html`
      <${Notice} kind="info" text=${`It is ${instance.state}, as ${instance.shape}. Unload it to choose another plan.`} />
      <div class="buttons">
        ${!instance.only_embeds && html`<button type="button" class="button primary" onClick=${() => chatWith(model)}>Chat</button>`}
        <button type="button" class="button" onClick=${() => unload(model)}>Unload</button>
      </div>
    `;
  }
  if (!preview) {
    return html`
      <${OptionFields} options=${options} onChange=${setOptions} />
      ${error ? html`<${Notice} kind="error" title="It cannot be planned" text=${error} />` : html`<${Waiting} label="Planning…" />`}
    `;
  }
  return html`
    <${OptionFields} options=${options} onChange=${setOptions} />
    ${preview.notes?.map((text) => html`<${Notice} kind="info" text=${text} />`)}
    ${
      preview.plans.length
        ? html`<${Plans} ...${{ status, model, options, preview }} />`
        : html`<${Notice} kind="error" title="No plan fits" text="Each reason is below." />`
    }
    ${preview.rejected.length > 0 && html`<${Refusals} rejected=${preview.rejected} />`}
  `;
}
