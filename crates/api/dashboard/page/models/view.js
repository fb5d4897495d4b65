// Choosing a model.

import { actions, download, isSameModel, remove } from "../lib/actions.js";
import { useListing } from "../lib/api.js";
import { occasionOf } from "../lib/live.js";
import { addressOf, go } from "../lib/route.js";
import { classes, html, useEffect, useRef, useState, useStore } from "../lib/ui.js";
import { DeleteButton, Empty, IconButton, Notice } from "../parts/widgets.js";
import { filesOf, sizes, whereabouts } from "./files.js";
import { Launcher, Running } from "./launcher.js";
import { Shelf } from "./shelf.js";

/** @import { Status, StoredModel } from "../lib/types.js" */

/** @param {{status: Status, asked: string, stored?: StoredModel[]}} props */
function Detail({ status, asked, stored }) {
  // Only the node knows what a short name or an address means, and says so with the plans.
  const [model, setModel] = useState(asked);
  const files = filesOf(stored ?? [], model);
  const has = (/** @type {string} */ extent) => !!files?.copies.some((copy) => copy.extent === extent);
  const running = status.instances.filter((one) => one.state !== "failed");
  const instance = running.find((one) => isSameModel(one.model, model));
  const sharing = running.filter((one) => one !== instance && files && filesOf(stored ?? [], one.model) === files);
  const isComing = status.downloads.some((one) => isSameModel(one.model, model) && one.state !== "failed");
  const canFetch = stored && !has("whole") && !isComing && /^[^/]+\/[^/]+$/.test(model);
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
        <h2>${asked.includes("/") ? model : asked}</h2>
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
          html`<${Launcher} ...${{ status, asked, occasion }} onResolve=${setModel} hasOnlyShards=${has("shard") && !has("whole")} />`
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
  const { changes } = useStore(actions);
  /** @type {{value?: {models: StoredModel[]}, error?: string}} */
  const { value, error } = useListing("v1/cluster/files", occasionOf(status) + changes);
  const detail = useRef(/** @type {HTMLElement | null} */ (null));
  useEffect(() => {
    if (!model) return;
    detail.current?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [model]);

  return html`<${PendingRemovals} status=${status} /><div class=${classes("models", model && "has-choice")}>
    <${Shelf} ...${{ status, error }} current=${model} stored=${value?.models} />
    <section class="card detail" aria-label="Plans" tabindex="-1" ref=${detail}>
      ${
        model
          ? html`<a class="back" href="#/models">All models</a>
              <${Detail} key=${model} status=${status} asked=${model} stored=${value?.models ?? (error ? [] : undefined)} />`
          : html`<${Empty} icon="models" title="Choose a model">
              <p>You will see each way to place it on your machines, with its predicted speed, and why the others cannot work.</p>
            <//>`
      }
    </section>
  </div>`;
}
