// One message of a transcript, and what can be done with it.

import { count, duration, figure, shortName } from "../lib/format.js";
import { classes, html, onSubmit, typed, useEffect, useRef, useState } from "../lib/ui.js";
import { Code, CopyButton, DeleteButton, IconButton, Notice, Waiting } from "../parts/widgets.js";
import { answerAgain, failedTries, isEmpty, isWritten, MOST_STREAMS, runs, showTry, triesOf } from "./answers.js";
import { Markdown } from "./markdown.js";
import { urlOf } from "./pictures.js";
import { removeMessage, revise } from "./state.js";

/** @import { Answer, Message, Picture, Status } from "../lib/types.js" */

const MOST_EDITOR_ROWS = 16;
const TOO_LONG = "This message alone is too long for the model. Edit it, or go on: later messages are sent without it.";

/** @param {Answer} answer */
function figuresOf({ model, timings, ending, error }) {
  const figures = [
    model && shortName(model),
    timings?.predicted_per_second && `${figure(timings.predicted_per_second)} tokens/s`,
    timings?.predicted_n && count(timings.predicted_n, "token"),
    timings?.first_token_ms && `first after ${duration(timings.first_token_ms / 1000)}`,
    timings?.cache_n && `${timings.cache_n} cached`,
    ending === "length" && "reached the limit",
    (ending === "stopped" || (!ending && !error)) && "stopped",
  ];
  return figures.filter(Boolean).join(" · ");
}

/** @param {{text: string, isGrowing: boolean}} props */
function Reasoning({ text, isGrowing }) {
  const [isOpen, setOpen] = useState(false);
  const onToggle = (/** @type {ToggleEvent} */ event) => setOpen(event.newState === "open");
  return html`<details class="reasoning" onToggle=${onToggle}>
    <summary>${isGrowing ? "Thinking…" : "Reasoning"}</summary>
    ${isOpen && html`<${Markdown} text=${text} />`}
  </details>`;
}

/** @param {{picture: Picture}} props */
function Thumbnail({ picture }) {
  const [url, setUrl] = useState(/** @type {string | undefined} */ (undefined));
  useEffect(() => void urlOf(picture).then(setUrl), [picture.id]);
  return url ? html`<img src=${url} alt=${picture.name} />` : html`<span class="muted">${picture.name}</span>`;
}

/** @param {{pictures: Picture[], onRemove?: (picture: Picture) => void}} props */
export function Pictures({ pictures, onRemove }) {
  const item = (/** @type {Picture} */ picture) =>
    html`<li key=${picture.id}>
      <${Thumbnail} picture=${picture} />
      ${onRemove && html`<${IconButton} icon="close" label=${`Remove ${picture.name}`} onClick=${() => onRemove(picture)} />`}
    </li>`;
  return pictures.length > 0 && html`<ul class="pictures">${pictures.map(item)}</ul>`;
}

/** @param {{id: string, message: Message, onAsk?: () => void, onClose: () => void}} props */
function Editor({ id, message, onAsk, onClose }) {
  const [text, setText] = useState(message.content);
  const input = useRef(/** @type {HTMLTextAreaElement | null} */ (null));
  useEffect(() => input.current?.focus(), []);
  const save = () => {
    revise(id, message.id, (stored) => ({ ...stored, content: text }));
    onClose();
  };
  const ask = () => {
    save();
    onAsk?.();
  };
  const rows = Math.min(MOST_EDITOR_ROWS, text.split("\n").length + 2);
  return html`<form class="editor stack" onSubmit=${onSubmit(save)}>
    <textarea ref=${input} aria-label="Edited text" dir="auto" rows=${rows} value=${text} onInput=${(/** @type {Event} */ event) => setText(typed(event))} />
    <div class="buttons end">
      <button type="button" class="button" onClick=${onClose}>Cancel</button>
      <button type="submit" class=${classes("button", !onAsk && "primary")}>Save</button>
      ${onAsk && html`<button type="button" class="button primary" onClick=${ask}>Ask again</button>`}
    </div>
  </form>`;
}

/** @param {{id: string, message: Message}} props */
function Tries({ id, message }) {
  const [index, all] = [message.earlier?.length ?? 0, triesOf(message).length];
  if (all === 1) return null;
  return html`
    <${IconButton} icon="previous" label="Earlier try" disabled=${index === 0} onClick=${() => showTry(id, message.id, index - 1)} />
    <span>${index + 1} of ${all}</span>
    <${IconButton} icon="next" label="Later try" disabled=${index === all - 1} onClick=${() => showTry(id, message.id, index + 1)} />
  `;
}

/** @param {{answer: Answer, isLive: boolean}} props */
function AnswerBody({ answer: { content, reasoning, calls = [], failover, error, is_too_long }, isLive }) {
  const moved = isLive ? "Failover: the answer goes on" : "Failover during this answer";
  return html`
    ${reasoning && html`<${Reasoning} text=${reasoning} isGrowing=${isLive && !content && !calls.length} />`}
    <${Markdown} text=${content} />
    ${calls.map(
      (call) =>
        html`<figure class="call">
          <figcaption class="muted">Calls the tool <code>${call.name}</code>, which this page does not run</figcaption>
          <${Code} text=${call.arguments} />
        </figure>`,
    )}
    ${failover && html`<${Notice} kind="warning" title=${moved} text=${failover} />`}
    ${error && html`<${Notice} kind="error" title=${is_too_long && TOO_LONG} text=${error} />`}
  `;
}

/**
 * `onAsk` is given for the last question, and `isLast` for the last message.
 * @param {{id: string, message: Message, status: Status, isLeftOut: boolean, isLast: boolean, onAsk?: () => void}} props
 */
export function Turn({ id, message, status, isLeftOut, isLast, onAsk }) {
  const [isEditing, setEditing] = useState(false);
  const editor = isEditing && html`<${Editor} ...${{ id, message, onAsk }} onClose=${() => setEditing(false)} />`;
  const changes = html`
    <${IconButton} icon="edit" label="Edit" onClick=${() => setEditing(true)} />
    <${DeleteButton} label="Remove the message" warning="The others stay. This cannot be undone." onDelete=${() => removeMessage(id, message)} />
  `;
  if (message.role === "user") {
    const { content, pictures = [] } = message;
    return html`<article class=${classes("question", isLeftOut && "left-out")} aria-label="Your message">
      ${
        editor ||
        html`<div class="bubble" dir="auto"><${Pictures} pictures=${pictures} />${content}</div>
          <footer>${changes}${isLast && onAsk && html`<button type="button" class="button" onClick=${onAsk}>Answer</button>`}</footer>`
      }
    </article>`;
  }

  const run = runs.get(id)?.messageId === message.id ? runs.get(id) : undefined;
  const [answer, isLive] = [run?.answer ?? message, !!run || isWritten(message)];
  const activity = () => {
    if (!run) return "Another tab is writing this answer…";
    if (run.start) return `Waiting: a browser can take ${MOST_STREAMS} answers at a time…`;
    const instance = status.instances.find((one) => one.model === answer.model);
    return isEmpty(answer) && (instance?.state === "ready" ? "Reading the prompt…" : "Loading the model…");
  };
  const [label, failure] = [isLive && activity(), isLast && failedTries.get(message.id)];
  const footer = html`<footer>
    <${Tries} ...${{ id, message }} />
    ${answer.content && html`<${CopyButton} text=${answer.content} label="Copy the answer" />`}
    ${isLast && html`<${IconButton} icon="again" label="Answer again" onClick=${() => answerAgain(id, message.id)} />`}
    ${changes}
    <span class="figures">${figuresOf(answer)}</span>
  </footer>`;
  return html`<article class=${classes("answer", isLeftOut && "left-out")} aria-label="Answer" aria-busy=${isLive}>
    ${editor || html`<${AnswerBody} ...${{ answer, isLive }} />`}
    ${label && html`<${Waiting} label=${label} />`}
    ${failure && html`<${Notice} kind="error" title="No new answer came, so this one stays" text=${failure} />`}
    ${!isLive && !isEditing && footer}
  </article>`;
}
