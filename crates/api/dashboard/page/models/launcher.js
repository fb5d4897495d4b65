// Choosing how to place one model, and launching it.

import { chatWith } from "../chat/state.js";
import { isSameModel, launch, unload } from "../lib/actions.js";
import { useAnswer } from "../lib/api.js";
import { capital, size } from "../lib/format.js";
import { go } from "../lib/route.js";
import { html, onSubmit, useEffect, useState } from "../lib/ui.js";
import { Notice, Waiting } from "../parts/widgets.js";
import { OptionFields, optionsIn, UNSET } from "./options.js";
import { identityOf, namesOf, Plans, Refusals } from "./plans.js";

/** @import { Instance, Options, Plan, Preview, Status } from "../lib/types.js" */
/** @typedef {{value?: Preview, error?: string, isFirst: boolean}} Planning */

/** Each key that is typed would otherwise have every node look at its disk. */
const TYPING_MS = 200;
const NO_NUMBER = "The context must be a number of tokens, such as `8192` or `32k`.";

/**
 * What asks for this plan and no other. A pipeline of tensor groups has no split of its own.
 * @param {Plan} plan
 * @param {Options} [options]
 */
const pinning = (plan, options) => ({
  ...options,
  on: namesOf(plan),
  split: plan.shape.includes("stages") ? "auto" : plan.split,
});

/** @param {{instance: Instance}} props */
export function Running({ instance: { model, state, shape, context, only_embeds } }) {
  const how = context > 0 ? `, as ${shape}` : "";
  return html`
    <${Notice} kind="info" text=${`It is ${state}${how}. Unload it to choose another plan.`} />
    <div class="buttons">
      ${!only_embeds && html`<button type="button" class="button primary" onClick=${() => chatWith(model)}>Chat</button>`}
      <button type="button" class="button" onClick=${() => unload(model)}>Unload</button>
    </div>
  `;
}

/**
 * `occasion` changes whenever the plans may have.
 * @param {{status: Status, asked: string, hasOnlyShards: boolean, occasion: string, onResolve: (model: string) => void}} props
 */
export function Launcher({ status, asked, hasOnlyShards, occasion, onResolve }) {
  const [fields, setFields] = useState(UNSET);
  const [choice, setChoice] = useState("");
  const [isClicked, setClicked] = useState(false);
  const options = optionsIn(fields);
  const pause = fields.context ? TYPING_MS : 0;
  /** @type {Planning} */
  const planning = useAnswer(options ? "v1/cluster/plan" : null, { model: asked, ...options }, occasion, pause);
  const resolved = planning.value?.model;
  useEffect(() => void (resolved && onResolve(resolved)), [resolved]);
  // Only under its own name does a model of config.toml get its settings.
  const model = (!status.named_models.some(({ name }) => isSameModel(name, asked)) && resolved) || asked;
  const { plans = [], rejected = [], notes = [], download_bytes } = planning.value ?? {};
  const chosen = plans.find((plan) => identityOf(plan) === choice) ?? plans.at(0);

  // The best plan is left to the planner, which may then move the model when machines join. But shards serve only their own.
  const isPinned = !!chosen && (chosen !== plans[0] || (hasOnlyShards && !download_bytes));
  const wanted = isPinned ? pinning(chosen, options) : options;
  // Naming a split can change its shares, so the row shows the plan that would really start.
  /** @type {Planning} */
  const check = useAnswer(isPinned ? "v1/cluster/plan" : null, { model, ...wanted }, occasion);
  const exact = check.value?.plans[0];
  const isSwapped = isPinned && !!check.value && (!exact || identityOf(exact) !== identityOf(chosen));
  const swap = exact ? `On these machines the planner takes ${exact.shape}.` : check.value?.rejected[0]?.reason;

  // A click that comes while the plans are being made again waits for them.
  const isBusy = planning.isFirst || check.isFirst;
  const canLaunch = !!chosen && !isSwapped && !check.error;
  useEffect(() => {
    if (!isClicked || isBusy) return;
    setClicked(false);
    if (!canLaunch || !wanted) return;
    launch(model, wanted);
    go("cluster");
  }, [isClicked, isBusy]);

  const download = download_bytes ? `, after a download of ${size(download_bytes)}` : "";
  const weight = download_bytes ? `Its weights are ${size(download_bytes)}. ` : "";
  const summary = chosen && `${capital(chosen.shape)} on ${namesOf(chosen).join(", ")}${download}`;
  const change = (/** @type {typeof fields} */ changed) => {
    setFields(changed);
    setClicked(false);
  };
  // The button lies above all that changes its height, so that it never moves from under a click.
  return html`<form class="launcher" onSubmit=${onSubmit(() => setClicked(true))}>
    <${OptionFields} status=${status} fields=${fields} onChange=${change} />
    <div class="launch">
      <button type="submit" class="button primary" disabled=${!isBusy && !canLaunch}>Launch</button>
      ${isBusy ? html`<${Waiting} label=${isClicked ? "Planning, then launching…" : "Planning…"} />` : html`<p class="muted">${canLaunch && summary}</p>`}
    </div>
    ${!options && html`<${Notice} kind="error" text=${NO_NUMBER} />`}
    ${planning.error && html`<${Notice} kind="error" title="It cannot be planned" text=${planning.error} />`}
    ${(isSwapped || check.error) && html`<${Notice} kind="warning" title="This plan cannot be asked for" text=${check.error ?? swap} />`}
    ${notes.map((text) => html`<${Notice} kind="info" text=${text} />`)}
    ${chosen && html`<${Plans} ...${{ status, plans }} chosen=${exact && !isSwapped ? exact : chosen} onChoose=${setChoice} />`}
    ${planning.value && !chosen && html`<${Notice} kind="error" title="No plan fits" text=${`${weight}Each reason is below.`} />`}
    ${rejected.length > 0 && html`<${Refusals} rejected=${rejected} />`}
  </form>`;
}
