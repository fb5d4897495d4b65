// The first steps: adding a machine, and pointing a client at the cluster.

import { hasKey } from "./lib/api.js";
import { count } from "./lib/format.js";
import { html, useState } from "./lib/ui.js";
import { Code, Notice, Section } from "./parts/widgets.js";

/** @import { Status } from "./lib/types.js" */

/** One word for a POSIX shell, whatever a model is called. @param {string} text */
const quoted = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/**
 * The key itself is never shown, since people share pictures of this page.
 * @param {string} model
 * @returns {Record<string, string>}
 */
function recipes(model) {
  const base = new URL(".", location.href).href.replace(/\/$/, "");
  const [url, name] = [quoted(base), JSON.stringify(model)];
  const key = hasKey() ? '"$PYROSOME_API_KEY"' : "unused";
  const messages = '[{"role": "user", "content": "Hello"}]';
  return {
    curl: [
      `curl ${quoted(`${base}/v1/chat/completions`)} \\`,
      ...(hasKey() ? ['  -H "Authorization: Bearer $PYROSOME_API_KEY" \\'] : []),
      `  -d ${quoted(`{"model": ${name},\n       "messages": ${messages}}`)}`,
    ].join("\n"),
    OpenAI: [
      ...(hasKey() ? ["import os"] : []),
      "from openai import OpenAI\n",
      "client = OpenAI(",
      `    base_url=${JSON.stringify(`${base}/v1`)},`,
      `    api_key=${hasKey() ? 'os.environ["PYROSOME_API_KEY"]' : '"unused"'},`,
      ")",
      "answer = client.chat.completions.create(",
      `    model=${name},`,
      `    messages=${messages},`,
      ")",
      "print(answer.choices[0].message.content)",
    ].join("\n"),
    Anthropic: `export ANTHROPIC_BASE_URL=${url}\nexport ANTHROPIC_AUTH_TOKEN=${key}\nexport ANTHROPIC_MODEL=${quoted(model)}`,
    Ollama: `export OLLAMA_HOST=${url}${hasKey() ? "\n# The client must send the API key as a bearer token." : ""}`,
  };
}

/** @param {{status: Status}} props */
function AddMachine({ status }) {
  const up = status.nodes.filter((node) => node.state === "up");
  const address = up.map((node) => node.address).find((one) => !/^(127\.|0\.0\.0\.0|\[::1?\])/.test(one));
  return html`<${Section} title="Add a machine">
    <ol class="card steps">
      <li>
        <h3>Print the cluster key</h3>
        <p>On a machine that is in the cluster. Whoever has this key can join.</p>
        <${Code} text="pyrosome key" />
      </li>
      <li>
        <h3>Start the new machine with it</h3>
        <p>Machines with one key find each other, on the network or over a direct cable.</p>
        <${Code} text=${"pyrosome key --set KEY\npyrosome serve"} />
      </li>
      <li>
        <h3>Watch it join</h3>
        <p>
          The cluster has <strong>${count(up.length, "machine")}</strong> now. If the new one does not appear, name a
          peer, and see <a href="#/health">Health</a>.
        </p>
        <${Code} text=${`pyrosome serve --peer ${quoted(address ?? "HOST:52416")}`} />
      </li>
    </ol>
  <//>`;
}

/** @param {{status: Status}} props */
function AddClient({ status }) {
  const [client, setClient] = useState("curl");
  const all = recipes(status.instances.find((one) => one.state === "ready" && !one.only_embeds)?.model ?? "MODEL");
  const isLocal = /^(localhost|127\.|\[::1\])/.test(location.hostname);
  const reach =
    "For clients on other machines, start this node with `--host 0.0.0.0 --api-key KEY` and use its address.";
  return html`<${Section} title="Connect a client">
    <div class="card stack">
      <p class="muted">Every machine answers the OpenAI, Anthropic and Ollama APIs, wherever the model runs.</p>
      <div class="segments" role="group" aria-label="Client">
        ${Object.keys(all).map(
          (name) =>
            html`<button type="button" aria-pressed=${name === client} onClick=${() => setClient(name)}>${name}</button>`,
        )}
      </div>
      <${Code} text=${all[client]} />
      ${isLocal && html`<${Notice} kind="info" text=${reach} />`}
    </div>
  <//>`;
}

/** @param {{status: Status}} props */
export const ConnectView = ({ status }) => html`
  <div class="halves"><${AddMachine} status=${status} /><${AddClient} status=${status} /></div>
  <p class="colophon"><a href="dashboard/vendor/LICENSES.txt">Licences of this page's libraries</a></p>
`;
