import { useListing } from "../lib/api.js";
import { count } from "../lib/format.js";
import { occasionOf } from "../lib/live.js";
import { addressOf } from "../lib/route.js";
import { classes, html, typed, useLayoutEffect, useRef, useState, useStore } from "../lib/ui.js";
import { Icon } from "../parts/icon.js";
import { DeleteButton, Empty, IconButton, Notice } from "../parts/widgets.js";
import { answerAfter, answerAgain, isWritten, runs, say } from "./answers.js";
import { Composer } from "./composer.js";
import { Turn } from "./message.js";
import { urlOf } from "./pictures.js";
import { SettingsDialog } from "./settings.js";
import { chat, chooseModel, forget, isUnsaved, picturesOf } from "./state.js";

/** @import { Children, Conversation, Draft, Status } from "../lib/types.js" */

/** Within this many pixels of the end, the transcript follows the answer. */
const FOLLOW = 48;

/** @param {Conversation} conversation */
async function exportFile(conversation) {
  const urls = await Promise.all(picturesOf(conversation).map(async (one) => [one.id, await urlOf(one)]));
  const whole = { ...conversation, ...(urls.length > 0 && { pictures: Object.fromEntries(urls) }) };
  const href = URL.createObjectURL(new Blob([JSON.stringify(whole, null, 2)], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: `conversation-${conversation.id}.json` }).click();
  URL.revokeObjectURL(href);
}

/** @param {{current: string, onLeave: () => void}} props */
function History({ current, onLeave }) {
  const { conversations, unreadable } = chat.state;
  const kept = `${count(unreadable, "stored conversation")} cannot be read by this version, and will be left alone.`;
  const item = (/** @type {Conversation} */ conversation) => {
    const { id, title } = conversation;
    return html`<li key=${id} class=${classes(id === current && "current")}>
      <a href=${addressOf("chat", id)} dir="auto" title=${title} aria-current=${id === current ? "true" : undefined} onClick=${onLeave}>${title}</a>
      <${DeleteButton} label="Delete the conversation" warning=${`“${title}” is kept only in this browser.`} onDelete=${() => forget(conversation)} />
    </li>`;
  };
  return html`<aside class="history" aria-label="Conversations">
    <a class="button" href="#/chat" onClick=${onLeave}><${Icon} name="plus" />New chat</a>
    <ul>
      ${conversations.toSorted((a, b) => b.updated - a.updated).map(item)}
    </ul>
    ${unreadable > 0 && html`<${Notice} kind="warning" text=${kept} />`}
    <p class="muted">Conversations are kept in this browser.</p>
  </aside>`;
}

/** @param {{turns: number, children: Children}} props */
function Transcript({ turns, children }) {
  const element = useRef(/** @type {HTMLElement | null} */ (null));
  const place = useRef({ follows: true, top: 0 });
  useLayoutEffect(() => {
    place.current.follows = true;
  }, [turns]);
  useLayoutEffect(() => {
    if (place.current.follows) element.current?.scrollTo(0, element.current.scrollHeight);
  });
  // Growing text also moves the end away, so only scrolling up lets go of it.
  const onScroll = () => {
    const { scrollTop = 0, scrollHeight = 0, clientHeight = 0 } = element.current ?? {};
    const { follows, top } = place.current;
    place.current = {
      follows: scrollHeight - scrollTop - clientHeight < FOLLOW || (follows && scrollTop >= top),
      top: scrollTop,
    };
  };
  return html`<div class="transcript" role="log" aria-label="Messages" tabindex="0" ref=${element} onScroll=${onScroll}>
    <div>${children}</div>
  </div>`;
}

/** The names that can answer, with the running models first. @param {Status} status */
function useModels(status) {
  /** @type {{value?: {data: {id: string, sees_images: boolean}[]}}} */
  const { value } = useListing("v1/models", occasionOf(status));
  const running = status.instances.filter((one) => one.state !== "failed" && !one.only_embeds).map((one) => one.model);
  const failed = status.instances.filter((one) => one.state === "failed").map((one) => one.model);
  const stored = (value?.data ?? [])
    .map(({ id }) => id)
    .filter((id) => !status.instances.some((one) => one.model === id));
  return {
    running,
    failed,
    stored,
    isListed: !!value,
    seeing: (value?.data ?? []).filter((one) => one.sees_images).map(({ id }) => id),
  };
}

/** Escape stops the answer wherever the focus is, unless a dialog takes it. @param {string} id */
function useEscape(id) {
  useLayoutEffect(() => {
    const onKeyDown = (/** @type {KeyboardEvent} */ { key, isComposing }) => {
      if (key === "Escape" && !isComposing && !document.querySelector("dialog[open]")) runs.get(id)?.stop.abort();
    };
    addEventListener("keydown", onKeyDown);
    return () => removeEventListener("keydown", onKeyDown);
  }, [id]);
}

/** @param {{conversation: Conversation, status: Status}} props */
function Turns({ conversation: { id, messages }, status }) {
  const lastQuestion = messages.findLastIndex(({ role }) => role === "user");
  const reply = messages[lastQuestion + 1];
  const ask = () => (reply ? answerAgain(id, reply.id) : answerAfter(id));
  const canAsk = !runs.has(id) && !(reply && isWritten(reply));
  const leftOut = messages.findLast(({ timings }) => timings)?.left_out ?? 0;
  const cutoff = `The ${count(leftOut, "message")} above did not fit the context, so the last answer was written without them`;
  return messages.flatMap((message, index) => [
    index > 0 && index === leftOut && html`<p key="cutoff" class="cutoff" role="note">${cutoff}</p>`,
    html`<${Turn}
      key=${message.id}
      ...${{ id, message, status }}
      isLeftOut=${index < leftOut}
      isLast=${index === messages.length - 1}
      onAsk=${index === lastQuestion && canAsk ? ask : undefined}
    />`,
  ]);
}

/** @param {{status: Status, subject: string}} props */
export function ChatView({ status, subject }) {
  const { conversations, model: chosen } = useStore(chat);
  const [panel, setPanel] = useState(/** @type {"history" | "settings" | null} */ (null));
  const { running, failed, stored, isListed, seeing } = useModels(status);
  const names = [...running, ...stored, ...failed];
  const conversation = conversations.find((one) => one.id === subject);
  const { id = "", messages = [] } = conversation ?? {};
  // Only a hand changes a conversation's model. A new one takes the last choice while the cluster has it.
  const model = conversation?.model || (names.includes(chosen) || !isListed ? chosen : "") || (names[0] ?? "");
  const failure = status.instances.find((one) => one.model === model && one.state === "failed")?.error;
  const run = runs.get(id);
  useEscape(id);
  const close = () => setPanel(null);

  const group = (/** @type {string} */ label, /** @type {string[]} */ members) =>
    members.length > 0 &&
    html`<optgroup label=${label}>${members.map((name) => html`<option value=${name}>${name}</option>`)}</optgroup>`;
  const opening =
    model || !isListed
      ? html`<${Empty} icon="chat" title="Ask anything"><p>The answer is computed on your own machines.</p><//>`
      : html`<${Empty} icon="chat" title="No model to talk to"><a class="button primary" href="#/models">Launch a model</a><//>`;
  const full =
    "The browser's storage is full or turned off. Delete older conversations, and it is saved by itself; or export it.";
  return html`<div class=${classes("chat", panel === "history" && "shows-history")}>
    <${History} current=${id} onLeave=${close} />
    <div class="talk">
      <div class="toolbar">
        <${IconButton} icon="menu" label="Conversations" aria-expanded=${panel === "history"} onClick=${() => setPanel(panel ? null : "history")} />
        <select aria-label="Model" value=${model} disabled=${!model} onChange=${(/** @type {Event} */ event) => chooseModel(typed(event), id)}>
          ${!model && html`<option value="">No model</option>`}${group("Running", running)}${group("Loads when asked", stored)}
          ${group("Failed", failed)}${group("Not listed now", model && !names.includes(model) ? [model] : [])}
        </select>
        ${conversation && html`<${IconButton} icon="download" label="Export the conversation" onClick=${() => exportFile(conversation)} />`}
        <${IconButton} icon="settings" label="Settings" onClick=${() => setPanel("settings")} />
      </div>
      <${Transcript} key=${id} turns=${messages.length}>
        ${conversation ? html`<${Turns} ...${{ conversation, status }} />` : opening}
        ${failure && !run && !messages.at(-1)?.error && html`<${Notice} kind="warning" title=${`${model} has failed`} text=${failure} />`}
        ${conversation && isUnsaved(conversation) && html`<${Notice} kind="error" title="This conversation is not saved" text=${full} />`}
      <//>
      <${Composer}
        id=${id}
        canSend=${!!model}
        seesImages=${seeing.includes(model)}
        onSend=${(/** @type {Draft} */ draft) => say(conversation, draft, model)}
        onStop=${run && (() => run.stop.abort())}
      />
    </div>
    ${panel === "settings" && html`<${SettingsDialog} onClose=${close} />`}
  </div>`;
}
