// Asking for the API key.

import { setKey } from "./lib/api.js";
import { live, refresh } from "./lib/live.js";
import { html, onSubmit, typed, useEffect, useRef, useState } from "./lib/ui.js";
import { Icon } from "./parts/icon.js";
import { Notice } from "./parts/widgets.js";

export function Unlock() {
  const [text, setText] = useState("");
  const [remember, setRemember] = useState(false);
  const [isRefused, setRefused] = useState(false);
  const input = useRef(/** @type {HTMLInputElement | null} */ (null));
  useEffect(() => input.current?.focus(), []);

  const unlock = async () => {
    // A header can carry nothing else, so no node has such a key.
    if (!/^[ -~]+$/.test(text.trim())) return setRefused(true);
    setKey(text.trim(), remember);
    await refresh();
    if (live.state.connection !== "locked") return;
    setKey(null, false);
    setRefused(true);
    input.current?.select();
  };
  return html`<form class="card unlock" onSubmit=${onSubmit(unlock)}>
    <${Icon} name="lock" />
    <h2>This node asks for its API key</h2>
    <p class="muted">It was started with <code>--api-key</code> or <code>PYROSOME_API_KEY</code>.</p>
    <label class="field">
      API key
      <input ref=${input} type="password" required value=${text} onInput=${(/** @type {Event} */ event) => setText(typed(event))} />
    </label>
    <label class="check">
      <input type="checkbox" checked=${remember} onChange=${() => setRemember(!remember)} />Remember it in this browser
    </label>
    ${isRefused && html`<${Notice} kind="error" text="That is not this node's API key. The cluster key is a different one." />`}
    <button type="submit" class="button primary">Unlock</button>
  </form>`;
}
