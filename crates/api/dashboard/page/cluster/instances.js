// The models that run, or are on their way.

import { chatWith } from "../chat/state.js";
import { actions, cancelDownload, launch, unload } from "../lib/actions.js";
import { capital, count, duration, figure, percent, rate, shortName, size } from "../lib/format.js";
import { html, useStore } from "../lib/ui.js";
import { Empty, Notice, Progress, Prose } from "../parts/widgets.js";
import { colorOf, stagesOf } from "./derive.js";

/** @import { Download, Instance, Rank, Status } from "../lib/types.js" */

/** The least part of the strip in which a name can be read. */
const NAMED_SHARE = 0.16;

/** @param {{download: Download}} props */
function DownloadRow({ download }) {
  const { node, state, peer, done_bytes, total_bytes, bytes_per_s, seconds_left, error } = download;
  const share = total_bytes ? done_bytes / total_bytes : undefined;
  const activity = {
    waiting: "Waiting",
    checking: "Checking",
    failed: "Failed",
    downloading: `From ${peer ?? "the hub"}`,
  };
  const details = [
    total_bytes > 0 && `${size(done_bytes)} of ${size(total_bytes)}`,
    bytes_per_s && rate(bytes_per_s),
    seconds_left && `${duration(Math.ceil(seconds_left))} left`,
  ];
  return html`<li class="task">
    <div class="spread"><strong>${node}</strong><span>${activity[state]}</span></div>
    ${state !== "failed" && html`<${Progress} label=${`Download on ${node}`} share=${share} />`}
    ${error ? html`<span class="fault"><${Prose} text=${error} /></span>` : html`<span>${details.filter(Boolean).join(" · ")}</span>`}
  </li>`;
}

/** @param {{rank: Rank, isFetching: boolean}} props */
function LoadRow({ rank, isFetching }) {
  const share = rank.loaded_bytes > 0 ? Math.min(1, rank.loaded_bytes / rank.bytes) : undefined;
  const activity = share === undefined ? `Loading ${size(rank.bytes)}` : `${percent(share)} of ${size(rank.bytes)}`;
  return html`<li class="task">
    <div class="spread"><strong>${rank.node}</strong><span>${isFetching ? "Waiting for the others" : activity}</span></div>
    <${Progress} label=${`Loading on ${rank.node}`} share=${isFetching ? 0 : share} />
  </li>`;
}

/** The model from its first layer to its last, cut as the ranks hold it. @param {{instance: Instance}} props */
function Strip({ instance }) {
  const stages = stagesOf(instance);
  const layers = instance.stages.at(-1)?.layers.end ?? 0;
  return html`<div class="strip">
    ${stages.map(
      (stage) =>
        html`<div style=${{ flexGrow: Math.max(stage.layers, 0.5) }}>
          ${stage.seats.map(
            ({ rank, share }) =>
              html`<span style=${{ flexGrow: Math.max(share, 0.01) * 100 }} title=${`${rank.node}: ${stage.label}, ${size(rank.bytes)}`}>
                ${(share * stage.layers) / layers >= NAMED_SHARE && rank.node}
              </span>`,
          )}
        </div>`,
    )}
  </div>`;
}

/** @param {{instance: Instance}} props */
function Speed({ instance }) {
  const { measured_decode_tokens_per_s: measured, predicted_decode_tokens_per_s: predicted } = instance;
  const { running_requests: running, queued_requests: queued } = instance;
  const speed = instance.only_embeds ? null : (measured ?? predicted);
  return html`<div class="spread speed">
    ${speed ? html`<span><b>${figure(speed)}</b> tokens/s ${measured ? "measured" : "predicted"}</span>` : html`<span>Embeddings</span>`}
    <span>${running ? count(running, "request") : "Idle"}${queued > 0 && `, ${queued} queued`}</span>
  </div>`;
}

/** @param {{status: Status, instance: Instance}} props */
function InstanceCard({ status, instance }) {
  const { model, state, error, ranks, degraded, shape, context } = instance;
  const downloads = status.downloads.filter((download) => download.model === model);
  const [isReady, hasFailed] = [state === "ready", state === "failed"];
  const loading = ranks.filter((rank) => !downloads.some((download) => download.node === rank.node));
  const fallbacks = [...new Set(ranks.flatMap((rank) => rank.fallbacks))];
  const tone = hasFailed ? "error" : degraded || state === "recovering" ? "warning" : isReady ? "good" : "info";
  return html`<article class="card instance" aria-label=${model} style=${{ "--color": colorOf(status, instance) }}>
    <div class="spread">
      <h3 title=${model}><i class="dot" />${shortName(model)}</h3>
      <span class=${`badge ${tone}`}>${isReady && degraded ? "Degraded" : capital(state)}</span>
    </div>
    ${context > 0 && html`<p class="muted">${capital(shape)} · ${count(context, "token")} of context</p>`}
    ${isReady && html`<${Speed} instance=${instance} /><${Strip} instance=${instance} />`}
    ${
      !isReady &&
      !hasFailed &&
      html`<ul class="tasks">
        ${downloads.map((download) => html`<${DownloadRow} download=${download} />`)}
        ${loading.map((rank) => html`<${LoadRow} rank=${rank} isFetching=${state === "downloading"} />`)}
      </ul>`
    }
    ${state === "downloading" && !downloads.length && !ranks.length && html`<${Progress} label="Starting the download" />`}
    ${error && html`<${Notice} kind=${hasFailed ? "error" : "warning"} text=${error} />`}
    ${
      fallbacks.length > 0 &&
      html`<details>
        <summary>Why not a faster transport?</summary>
        ${fallbacks.map((text) => html`<p class="muted"><${Prose} text=${text} /></p>`)}
      </details>`
    }
    <div class="buttons">
      ${isReady && !instance.only_embeds && html`<button type="button" class="button" onClick=${() => chatWith(model)}>Chat</button>`}
      ${hasFailed && html`<button type="button" class="button" onClick=${() => launch(model, {})}>Try again</button>`}
      <button type="button" class="button" onClick=${() => unload(model)}>
        ${isReady ? "Unload" : hasFailed ? "Remove" : "Cancel"}
      </button>
    </div>
  </article>`;
}

/** A model that has no instance yet. @param {{model: string, downloads: Download[]}} props */
function ArrivalCard({ model, downloads }) {
  const hasFailed = downloads.length > 0 && downloads.every((download) => download.state === "failed");
  const state = hasFailed ? "Failed" : downloads.length ? "Downloading" : "Planning";
  return html`<article class="card instance" aria-label=${model}>
    <div class="spread">
      <h3 title=${model}>${shortName(model)}</h3>
      <span class=${`badge ${hasFailed ? "error" : "info"}`}>${state}</span>
    </div>
    ${
      downloads.length
        ? html`<ul class="tasks">${downloads.map((download) => html`<${DownloadRow} download=${download} />`)}</ul>
            <div class="buttons">
              <button type="button" class="button" onClick=${() => cancelDownload(model)}>${hasFailed ? "Dismiss" : "Cancel"}</button>
            </div>`
        : html`<${Progress} label="Planning" />`
    }
  </article>`;
}

/** @param {{status: Status}} props */
export function Instances({ status }) {
  const { launching } = useStore(actions);
  const { instances, downloads } = status;
  const named = new Set([...launching, ...downloads.map((download) => download.model)]);
  const arriving = [...named].filter((model) => !instances.some((instance) => instance.model === model));
  return html`<section class="instances" aria-label="Running models">
    ${instances.map((instance) => html`<${InstanceCard} key=${instance.model} ...${{ status, instance }} />`)}
    ${arriving.map(
      (model) =>
        html`<${ArrivalCard} key=${model} model=${model} downloads=${downloads.filter((one) => one.model === model)} />`,
    )}
    ${
      instances.length + arriving.length === 0
        ? html`<div class="card">
            <${Empty} icon="models" title="No model is running">
              <p>Choose one, and see how fast it would be on these machines before anything is downloaded.</p>
              <a class="button primary" href="#/models">Launch a model</a>
            <//>
          </div>`
        : html`<a class="button dashed" href="#/models">Launch another model</a>`
    }
  </section>`;
}
