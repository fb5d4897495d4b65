// Choosing a model.

import { actions, download, isSameModel, remove } from "../lib/actions.js";
import { useListing } from "../lib/api.js";
import { count, shortName, size } from "../lib/format.js";
import { occasionOf } from "../lib/live.js";
import { addressOf, go } from "../lib/route.js";
import { classes, html, onSubmit, typed, useEffect, useRef, useState, useStore } from "../lib/ui.js";
import { DeleteButton, Empty, IconButton, Notice, Section, Waiting } from "../parts/widgets.js";
import { CURATED } from "./curated.js";
import { Launcher, Running } from "./launcher.js";

/** @import { Status, StoredModel } from "../lib/types.js" */

const MOST_NAMES = 3;

/** People paste the address of a model's page. @param {string} text */
const modelNamed = (text) => text.trim().replace(/^(?:https?:\/\/)?(?:huggingface|hf)\.co\/([^/]+\/[^/?#]+).*$/i, "$1");

/** @param {StoredModel} model */
function whereabouts({ copies }) {
  const holders = (/** @type {string} */ extent) => {
    const names = [...new Set(copies.filter((copy) => copy.extent === extent).map((copy) => copy.node))];
    return names.length > MOST_NAMES ? count(names.length, "machine") : names.join(", ");
  };
  const [whole, shard, partial] = ["whole", "shard", "partial"].map(holders);
  return whole ? `On ${whole}` : shard ? `Shards on ${shard}` : `Partly downloaded on ${partial}`;
}

/** @param {StoredModel} model */
function sizes({ bytes, held_bytes }) {
  const [inMemory, onDisk] = [size(held_bytes ?? bytes), size(bytes)];
  return inMemory === onDisk ? onDisk : `${inMemory} in memory, ${onDisk} on disk`;
}

/** @param {{name: string, note: string, amount: string, current: string, isLoaded?: boolean}} props */
const Entry = ({ name, note, amount, current, isLoaded }) =>
  html`<li>
    <a href=${addressOf("models", name)} title=${name} aria-current=${name === current ? "true" : undefined}>
      <span class="spread"><strong>${shortName(name)}</strong>${isLoaded && html`<span class="badge good">Loaded</span>`}</span>
      <span class="spread muted"><span>${note}</span><span>${amount}</span></span>
    </a>
  </li>`;

/** @param {string} name */
const untagged = (name) => name.replace(/:[^:/]*$/, "");

/**
 * A checkpoint is listed without the tag that quantizes it as it loads, and the only GGUF variant may be named without its own.
 * @param {StoredModel[]} stored
 * @param {string} model
 */
function filesOf(stored, model) {
  const variants = stored.filter(({ name }) => isSameModel(untagged(name), model));
  const named = (/** @type {string} */ wanted) => stored.find(({ name }) => isSameModel(name, wanted));
  return named(model) ?? named(untagged(model)) ?? (variants.length === 1 ? variants[0] : undefined);
}

/** @param {{status: Status, model: string, stored?: StoredModel[]}} props */
function Detail({ status, model, stored }) {
  const files = filesOf(stored ?? [], model);
  const has = (/** @type {string} */ extent) => !!files?.copies.some((copy) => copy.extent === extent);
  const running = status.instances.filter((one) => one.state !== "failed");
  const instance = running.find((one) => isSameModel(one.model, model));
  const sharing = running.filter((one) => one !== instance && files && filesOf(stored ?? [], one.model) === files);
  const isComing = status.downloads.some((one) => isSameModel(one.model, model) && one.state !== "failed");
  const canFetch = stored && !has("whole") && !isComing && /^[^/]+\//.test(model);
  const fetchOnly = () => {
    download(model);
    go("cluster");
  };
  const down = status.nodes.filter((node) => node.state === "down").map((node) => node.name);
  const later = down.length ? ` Those that are down (${down.join(", ")}) follow when they return.` : "";
  const warning = `What Pyrosome downloaded is deleted from every machine.${later} Model folders and other programs' files stay.`;
  const occasion = occasionOf(status) + JSON.stringify(files?.copies.map(({ node, extent }) => [node, extent]));
  return html`
    <header class="spread">
      <div>
        <h2>${model}</h2>
        ${files && html`<p class="muted">${whereabouts(files)} · ${sizes(files)}</p>`}
      </div>
      <div class="buttons">
        ${canFetch && html`<${IconButton} icon="download" label="Download without launching" onClick=${fetchOnly} />`}
        ${files?.removable && html`<${DeleteButton} label="Delete the files" warning=${warning} onDelete=${() => remove(files.name)} />`}
      </div>
    </header>
    ${sharing.map(
      (other) =>
        html`<${Notice} kind="info" text=${`These files are in use as ${other.model}.`}><a href=${addressOf("models", other.model)}>Show</a><//>`,
    )}
    ${
      instance
        ? html`<${Running} instance=${instance} />`
        : stored &&
          html`<${Launcher} ...${{ status, model, occasion }} hasOnlyShards=${has("shard") && !has("whole")} />`
    }
  `;
}

/** @param {{status: Status}} props */
function PendingRemovals({ status: { pending_removals: pending } }) {
  return [...new Set(pending.map(({ model }) => model))].map((model) => {
    const names = pending.filter((one) => one.model === model).map(({ node }) => node);
    const text = `Machines that are down delete their copies when they return: ${names.join(", ")}.`;
    return html`<${Notice} kind="warning" title=${`${model} is not deleted everywhere yet`} text=${text} />`;
  });
}

/** @param {{status: Status, subject: string}} props */
export function ModelsView({ status, subject: model }) {
  const [text, setText] = useState("");
  const { changes } = useStore(actions);
  /** @type {{value?: {models: StoredModel[]}, error?: string}} */
  const { value, error } = useListing("v1/cluster/files", occasionOf(status) + changes);
  const detail = useRef(/** @type {HTMLElement | null} */ (null));
  useEffect(() => {
    if (!model) return;
    detail.current?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [model]);

  const stored = value?.models ?? [];
  const sought = modelNamed(text);
  const matches = (/** @type {{name: string}} */ { name }) => name.toLowerCase().includes(sought.toLowerCase());
  const local = stored.filter(matches);
  const suggested = CURATED.filter(matches).filter(({ name }) => !stored.some((one) => one.name === name));
  const isReady = (/** @type {StoredModel} */ files) =>
    status.instances.some((one) => one.state === "ready" && filesOf(stored, one.model) === files);
  const open = () => {
    const listed = [...local, ...suggested].map((one) => one.name);
    const exact = listed.find((name) => name.toLowerCase() === sought.toLowerCase());
    go("models", exact ?? (listed.length === 1 && !sought.includes("/") ? listed[0] : sought));
  };
  return html`<${PendingRemovals} status=${status} /><div class=${classes("models", model && "has-choice")}>
    <div class="shelf">
      <form class="finder" onSubmit=${onSubmit(open)}>
        <input
          aria-label="Model name or Hugging Face id"
          placeholder="Filter, or enter org/repo"
          required
          autocapitalize="off"
          spellcheck=${false}
          value=${text}
          onInput=${(/** @type {Event} */ event) => setText(typed(event))}
        />
        <button type="submit" class="button">Plan</button>
      </form>
      <${Section} title="In the cluster">
        ${error && html`<${Notice} kind="error" text=${error} />`}
        ${!value && !error && html`<${Waiting} label="Listing the models…" />`}
        ${value && local.length === 0 && html`<p class="muted">${stored.length ? "None has this name." : "No machine has a model yet."}</p>`}
        <ul class="card flush entries">
          ${local.map(
            (one) =>
              html`<${Entry} name=${one.name} note=${whereabouts(one)} amount=${size(one.held_bytes ?? one.bytes)} current=${model} isLoaded=${isReady(one)} />`,
          )}
        </ul>
      <//>
      ${
        suggested.length > 0 &&
        html`<${Section} title="From Hugging Face">
          <ul class="card flush entries">
            ${suggested.map((one) => html`<${Entry} ...${one} amount=${`~${size(one.gigabytes * 1e9)}`} current=${model} />`)}
          </ul>
        <//>`
      }
    </div>
    <section class="card detail" aria-label="Plans" tabindex="-1" ref=${detail}>
      ${
        model
          ? html`<a class="back" href="#/models">All models</a>
              <${Detail} key=${model} ...${{ status, model }} stored=${value?.models ?? (error ? [] : undefined)} />`
          : html`<${Empty} icon="models" title="Choose a model">
              <p>You will see each way to place it on your machines, with its predicted speed, and why the others cannot work.</p>
            <//>`
      }
    </section>
  </div>`;
}
