// Small pieces that several views use.

import { classes, html, useEffect, useLayoutEffect, useRef, useState } from "../lib/ui.js";
import { Icon } from "./icon.js";

/** @import { Children } from "../lib/types.js" */
/** @import { IconName } from "./icon.js" */

const COPIED_MS = 1500;

/** A node's message, with what it puts in backticks set as code. @param {{text: string}} props */
export const Prose = ({ text }) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));

/** @param {{icon: IconName, label: string, onClick: () => void}} props */
export const IconButton = ({ icon, label, ...rest }) =>
  html`<button type="button" class="icon-button" aria-label=${label} title=${label} ...${rest}>
    <${Icon} name=${icon} />
  </button>`;

/** @param {{kind: "error" | "warning" | "info", title?: string, text?: string, children?: Children}} props */
export const Notice = ({ kind, title, text, children }) =>
  html`<div class=${`notice ${kind}`} role=${kind === "error" ? "alert" : "status"}>
    <${Icon} name=${kind} />
    <p>${title && html`<strong>${title}</strong>`}${text && html`<${Prose} text=${text} />`}</p>
    ${children}
  </div>`;

/** @param {{icon: IconName, title: string, children: Children}} props */
export const Empty = ({ icon, title, children }) =>
  html`<div class="empty"><${Icon} name=${icon} /><h3>${title}</h3>${children}</div>`;

/** @param {{label: string}} props */
export const Waiting = ({ label }) => html`<p class="waiting" role="status"><span class="spinner" />${label}</p>`;

/** @param {{title: string, aside?: Children, children: Children}} props */
export const Section = ({ title, aside, children }) =>
  html`<section class="section" aria-label=${title}>
    <header><h2>${title}</h2>${aside}</header>
    ${children}
  </section>`;

/** @param {{label: string, total: number, parts: {value: number, color: string}[]}} props */
export const Bar = ({ label, total, parts }) =>
  html`<span class="bar" role="img" aria-label=${label} title=${label}>
    ${parts
      .filter((part) => part.value > 0 && total > 0)
      .map(({ value, color }) => html`<i style=${{ width: `${(100 * value) / total}%`, background: color }} />`)}
  </span>`;

/** Without a `share` it shows only that work goes on. @param {{label: string, share?: number}} props */
export const Progress = ({ label, share }) =>
  html`<span
    class=${classes("bar", "progress", share === undefined && "unknown")}
    role="progressbar"
    aria-label=${label}
    aria-valuenow=${share === undefined ? undefined : Math.round(share * 100)}
  ><i style=${{ width: `${100 * (share ?? 0.3)}%` }} /></span>`;

/**
 * Browsers offer the clipboard only to localhost and HTTPS, and a node is often opened by its address.
 * @param {string} text
 */
export async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const fill = (/** @type {ClipboardEvent} */ event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

/** @param {{text: string, label?: string}} props */
export function CopyButton({ text, label = "Copy" }) {
  const [isCopied, setCopied] = useState(false);
  useEffect(() => {
    const timer = isCopied ? setTimeout(() => setCopied(false), COPIED_MS) : undefined;
    return () => clearTimeout(timer);
  }, [isCopied]);
  const onClick = () => copy(text).then(() => setCopied(true));
  return html`<${IconButton} icon=${isCopied ? "check" : "copy"} label=${isCopied ? "Copied" : label} onClick=${onClick} />`;
}

/** @param {{text: string, label?: string}} props */
export const Code = ({ text, label }) =>
  html`<div class="code"><pre tabindex="0"><code>${text}</code></pre><${CopyButton} ...${{ text, label }} /></div>`;

/**
 * The browser's own dialog keeps the focus inside, closes on Escape and gives the focus back.
 * @param {{title: string, onClose: () => void, children: Children}} props
 */
export function Dialog({ title, onClose, children }) {
  const dialog = useRef(/** @type {HTMLDialogElement | null} */ (null));
  useLayoutEffect(() => {
    const element = dialog.current;
    element?.showModal();
    return () => element?.close();
  }, []);
  return html`<dialog ref=${dialog} aria-label=${title} onClose=${onClose}><h2>${title}</h2>${children}</dialog>`;
}

/** @param {{label: string, warning: string, onDelete: () => void}} props */
export function DeleteButton({ label, warning, onDelete }) {
  const [isAsking, setAsking] = useState(false);
  const close = () => setAsking(false);
  const confirm = () => {
    close();
    onDelete();
  };
  return html`
    <${IconButton} icon="trash" label=${label} onClick=${() => setAsking(true)} />
    ${
      isAsking &&
      html`<${Dialog} title=${`${label}?`} onClose=${close}>
        <p class="muted">${warning}</p>
        <div class="buttons end">
          <button type="button" class="button" onClick=${close}>Keep</button>
          <button type="button" class="button danger" onClick=${confirm}>Delete</button>
        </div>
      <//>`
    }
  `;
}
