// The system prompt and sampling. An empty field leaves the choice to the node.

import { keep, readJson } from "../lib/storage.js";
import { html, onSubmit, typed, useState } from "../lib/ui.js";
import { Dialog, Notice } from "../parts/widgets.js";

/** @import { Settings } from "../lib/types.js" */

const VERSION = 1;
/** @type {Settings} */
const DEFAULTS = { system: "", temperature: "0.7", top_p: "", max_tokens: "", seed: "", extra: "" };
const NUMBERS = /** @type {const} */ ([
  ["temperature", "Temperature", { min: 0, max: 100, step: "any", placeholder: "1" }],
  ["top_p", "Top-p", { min: 0, max: 1, step: "any", placeholder: "1" }],
  ["max_tokens", "Most tokens", { min: 1, placeholder: "No limit" }],
  ["seed", "Seed", { min: 0, placeholder: "Random" }],
]);

/** @returns {Settings} */
export function loadSettings() {
  const stored = readJson("settings");
  const texts = Object.entries(stored?.version === VERSION ? stored : {}).filter(
    ([, text]) => typeof text === "string",
  );
  return { ...DEFAULTS, ...Object.fromEntries(texts) };
}

/** Throws if the further fields are not a JSON object. @param {Settings} settings */
export function requestFields(settings) {
  const extra = JSON.parse(settings.extra.trim() || "{}");
  if (extra?.constructor !== Object) throw new Error("the further request fields are not a JSON object");
  const given = NUMBERS.filter(([field]) => settings[field] !== "");
  return { ...Object.fromEntries(given.map(([field]) => [field, Number(settings[field])])), ...extra };
}

/** @param {{onClose: () => void}} props */
export function SettingsDialog({ onClose }) {
  const [settings, setSettings] = useState(loadSettings);
  const [isInvalid, setInvalid] = useState(false);
  const bound = (/** @type {keyof Settings} */ field) => ({
    value: settings[field],
    onInput: (/** @type {Event} */ event) => setSettings({ ...settings, [field]: typed(event) }),
  });
  const save = () => {
    try {
      requestFields(settings);
    } catch {
      return setInvalid(true);
    }
    keep("settings", JSON.stringify({ version: VERSION, ...settings }));
    onClose();
  };
  return html`<${Dialog} title="Chat settings" onClose=${onClose}>
    <form class="stack" onSubmit=${onSubmit(save)}>
      <label class="field">System prompt<textarea rows="3" dir="auto" ...${bound("system")} /></label>
      <div class="options">
        ${NUMBERS.map(
          ([field, label, limits]) =>
            html`<label class="field">${label}<input type="number" ...${limits} ...${bound(field)} /></label>`,
        )}
      </div>
      <label class="field">
        Further request fields
        <textarea rows="2" class="mono" spellcheck=${false} placeholder='{"top_k": 40}' ...${bound("extra")} />
      </label>
      ${isInvalid && html`<${Notice} kind="error" text=${'The further fields must be a JSON object, such as `{"top_k": 40}`.'} />`}
      <div class="buttons end">
        <button type="button" class="button" onClick=${() => setSettings(DEFAULTS)}>Reset</button>
        <button type="button" class="button" onClick=${onClose}>Cancel</button>
        <button type="submit" class="button primary">Save</button>
      </div>
    </form>
  <//>`;
}
