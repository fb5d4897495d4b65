// The models to choose from: those that the cluster has, and the hub's by their short names.

import { useAnswer } from "../lib/api.js";
import { shortName, size } from "../lib/format.js";
import { addressOf, go } from "../lib/route.js";
import { html, onSubmit, typed, useState } from "../lib/ui.js";
import { Notice, Section, Waiting } from "../parts/widgets.js";
import { filesOf, whereabouts } from "./files.js";

/** @import { Status, StoredModel } from "../lib/types.js" */

/** A way in, from a model for one laptop to one for several large machines. */
export const FEATURED = [
  { name: "smollm2:360m", note: "Tiny, for a first try" },
  { name: "llama3.2:3b", note: "For any laptop" },
  { name: "qwen3:8b", note: "Reasoning on one laptop" },
  { name: "gpt-oss:20b", note: "Reasoning and tools" },
  { name: "qwen3-coder:30b", note: "For coding agents, and fast on CPUs" },
  { name: "gpt-oss:120b", note: "For one large machine, or two" },
  { name: "qwen3:235b", note: "For several machines" },
  { name: "deepseek-v3.1:671b", note: "For several large machines" },
];

/** @param {{name: string, note: string, amount?: string, current: string, isLoaded?: boolean}} props */
const Entry = ({ name, note, amount, current, isLoaded }) =>
  html`<li>
    <a href=${addressOf("models", name)} title=${name} aria-current=${name === current ? "true" : undefined}>
      <span class="spread"><strong>${shortName(name)}</strong>${isLoaded && html`<span class="badge good">Loaded</span>`}</span>
      <span class="spread muted"><span>${note}</span><span>${amount}</span></span>
    </a>
  </li>`;

/** @param {{status: Status, current: string, stored?: StoredModel[], error?: string}} props */
export function Shelf({ status, current, stored, error }) {
  const [text, setText] = useState("");
  const [showsAll, setShowsAll] = useState(false);
  /** @type {{value?: {short_names: {name: string, repository: string}[]}}} */
  const { value } = useAnswer("v1/cluster/short-names");
  const all = (value?.short_names ?? []).map(({ name, repository }) => ({ name, note: repository }));

  const sought = text.trim();
  const matches = (/** @type {string} */ name) => name.toLowerCase().includes(sought.toLowerCase());
  const local = (stored ?? []).filter(({ name, short_names }) => [name, ...short_names].some(matches));
  const isNew = (/** @type {{name: string}} */ { name }) =>
    ![name, all.find((one) => one.name === name)?.note].some((one) => one && filesOf(stored ?? [], one));
  const offered = (sought || showsAll ? all : FEATURED).filter(({ name }) => matches(name)).filter(isNew);
  const isReady = (/** @type {StoredModel} */ files) =>
    status.instances.some((one) => one.state === "ready" && filesOf(stored ?? [], one.model) === files);
  // Whatever is not on the list is for the node to read: a repository, an address, or a name without its size.
  const open = () => {
    const listed = [...local, ...offered].map((one) => one.name);
    const exact = listed.find((name) => name.toLowerCase() === sought.toLowerCase());
    go("models", exact ?? (listed.length === 1 && !sought.includes("/") ? listed[0] : sought));
  };
  return html`<div class="shelf">
    <form class="finder" onSubmit=${onSubmit(open)}>
      <input
        aria-label="Model name or Hugging Face address"
        placeholder="qwen3, org/repo or an address"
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
      ${!stored && !error && html`<${Waiting} label="Listing the models…" />`}
      ${stored && local.length === 0 && html`<p class="muted">${stored.length ? "None has this name." : "No machine has a model yet."}</p>`}
      <ul class="card flush entries">
        ${local.map(
          (one) =>
            html`<${Entry} name=${one.name} note=${whereabouts(one)} amount=${size(one.held_bytes ?? one.bytes)} current=${current} isLoaded=${isReady(one)} />`,
        )}
      </ul>
    <//>
    ${
      (offered.length > 0 || !sought) &&
      html`<${Section} title="From Hugging Face">
        <ul class="card flush entries">${offered.map((one) => html`<${Entry} ...${one} current=${current} />`)}</ul>
        ${
          !sought &&
          all.length > 0 &&
          html`<button type="button" class="button" onClick=${() => setShowsAll(!showsAll)}>
            ${showsAll ? "Show fewer" : `Show all ${all.length} names`}
          </button>`
        }
      <//>`
    }
  </div>`;
}
