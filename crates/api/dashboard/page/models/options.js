// What a user can ask of a placement.

import { html, typed } from "../lib/ui.js";

/** @import { Options, Status } from "../lib/types.js" */
/** @typedef {{split: string, transport: string, kv_type: string, context: string, on: string[]}} Fields */

const CHOICES = /** @type {const} */ ([
  ["split", "Split", ["tensor", "pipeline", "expert"]],
  ["transport", "Transport", ["rdma", "tcp", "shm"]],
  ["kv_type", "KV cache", ["f16", "q8_0", "f32"]],
]);

/** @type {Fields} */
export const UNSET = { split: "", transport: "", kv_type: "", context: "", on: [] };

/** `32768`, `32,768` or `32k`, as on the command line. NaN for anything else. @param {string} text */
function tokensIn(text) {
  const [, digits, thousands] = /^(\d+|\d{1,3}(?:[,_ ]\d{3})+) *(k?)$/i.exec(text.trim()) ?? [];
  return Number(digits?.replace(/\D/g, "")) * (thousands ? 1024 : 1) || Number.NaN;
}

/**
 * Undefined while the context is no number.
 * @param {Fields} fields
 * @returns {Options | undefined}
 */
export function optionsIn({ context, on, ...words }) {
  const tokens = context.trim() ? tokensIn(context) : undefined;
  if (tokens !== undefined && !Number.isSafeInteger(tokens)) return undefined;
  const chosen = Object.entries(words).filter(([, word]) => word);
  return { ...Object.fromEntries(chosen), ...(tokens && { context: tokens }), ...(on.length > 0 && { on }) };
}

/** @param {{status: Status, on: string[], onChange: (on: string[]) => void}} props */
function Machines({ status, on, onChange }) {
  // One that was picked stays in view when it goes down, so that it can be unpicked.
  const workers = status.nodes.filter((node) => node.worker && node.state === "up").map((node) => node.name);
  const names = [...new Set([...workers, ...on])].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const box = (/** @type {string} */ name) => {
    const toggle = () => onChange(on.includes(name) ? on.filter((other) => other !== name) : [...on, name].sort());
    return html`<label class="check" key=${name}>
      <input type="checkbox" checked=${on.includes(name)} onChange=${toggle} />${name}${!workers.includes(name) && " (down)"}
    </label>`;
  };
  if (names.length < 2 && on.length === 0) return null;
  return html`<fieldset class="picks">
    <legend>Machines: ${on.length ? "exactly these" : "any, unless you pick some"}</legend>
    ${names.map(box)}
  </fieldset>`;
}

/** @param {{status: Status, fields: Fields, onChange: (fields: Fields) => void}} props */
export function OptionFields({ status, fields, onChange }) {
  const set = (/** @type {keyof Fields} */ field) => (/** @type {Event} */ event) =>
    onChange({ ...fields, [field]: typed(event) });
  return html`
    <div class="options">
      ${CHOICES.map(
        ([field, label, words]) =>
          html`<label class="field">
            ${label}
            <select value=${fields[field]} onChange=${set(field)}>
              <option value="">auto</option>
              ${words.map((word) => html`<option>${word}</option>`)}
            </select>
          </label>`,
      )}
      <label class="field">
        Context
        <input placeholder="auto" autocapitalize="off" value=${fields.context} aria-invalid=${!optionsIn(fields)} onInput=${set("context")} />
      </label>
    </div>
    <${Machines} status=${status} on=${fields.on} onChange=${(/** @type {string[]} */ on) => onChange({ ...fields, on })} />
  `;
}
