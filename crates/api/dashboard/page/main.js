// The frame around the views: navigation, theme, and the state of the connection.

import { ChatView } from "./chat/view.js";
import { ClusterView } from "./cluster/view.js";
import { ConnectView } from "./connect.js";
import { HealthView } from "./health/view.js";
import { actions } from "./lib/actions.js";
import { forgetKey, hasKey, onKeyForgotten } from "./lib/api.js";
import { live, refresh } from "./lib/live.js";
import { route } from "./lib/route.js";
import { keep, read } from "./lib/storage.js";
import { classes, html, useEffect, useStore } from "./lib/ui.js";
import { ModelsView } from "./models/view.js";
import { Icon } from "./parts/icon.js";
import { Empty, IconButton, Notice, Prose, Waiting } from "./parts/widgets.js";
import { Unlock } from "./unlock.js";
import { render } from "./vendor/preact.js";

const VIEWS = [
  { name: "cluster", title: "Cluster", View: ClusterView },
  { name: "models", title: "Models", View: ModelsView },
  { name: "chat", title: "Chat", View: ChatView },
  { name: "health", title: "Health", View: HealthView },
  { name: "connect", title: "Connect", View: ConnectView },
];
const CONNECTIONS = { connecting: "Connecting", live: "Live", lost: "Disconnected", locked: "Locked" };

/** Choosing the system's theme follows the system again. */
function switchTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const other = (dataset.theme || system) === "dark" ? "light" : "dark";
  dataset.theme = other === system ? "" : other;
  keep("theme", dataset.theme || null);
}

function lock() {
  live.set({ connection: "locked", samples: [] });
  // This node may have no key, and then lets the page in again.
  refresh();
}

function signOut() {
  forgetKey();
  lock();
}

const focusView = () => document.querySelector("main")?.focus({ preventScroll: true });

/** @param {{current: string, connection: keyof typeof CONNECTIONS}} props */
const Header = ({ current, connection }) =>
  html`<header class="top">
    <button type="button" class="button skip" onClick=${focusView}>Skip to the content</button>
    <span class="brand"><img src="dashboard/icon.svg" alt="" />Pyrosome</span>
    <nav aria-label="Views">
      ${VIEWS.map(
        ({ name, title }) =>
          html`<a href=${`#/${name}`} aria-current=${name === current ? "page" : undefined}>
            <${Icon} name=${name} />${title}
          </a>`,
      )}
    </nav>
    <span class=${`connection ${connection}`} role="status"><i class="dot" />${CONNECTIONS[connection]}</span>
    <${IconButton} icon="theme" label="Switch between light and dark" onClick=${switchTheme} />
    ${hasKey() && html`<${IconButton} icon="lock" label="Forget the API key" onClick=${signOut} />`}
  </header>`;

function Failures() {
  const { failures } = useStore(actions);
  return failures.map(
    (failure) =>
      html`<${Notice} kind="error" title=${failure.title} text=${failure.message}>
        <${IconButton}
          icon="close"
          label="Dismiss"
          onClick=${() => actions.set({ failures: failures.filter((other) => other !== failure) })}
        />
      <//>`,
  );
}

function App() {
  const { connection, error, samples } = useStore(live);
  const { view, subject } = useStore(route);
  const { name, title, View } = VIEWS.find((one) => one.name === view) ?? VIEWS[0];
  const status = samples.at(-1)?.status;
  useEffect(() => {
    document.title = `${title} · Pyrosome`;
    scrollTo(0, 0);
    // The link that led here may be gone, and the keyboard would start over from the top.
    if (status && document.activeElement === document.body) focusView();
  }, [name]);

  const content = () => {
    if (connection === "locked") return html`<${Unlock} />`;
    if (status) return html`<${View} status=${status} subject=${subject} />`;
    if (connection === "connecting") return html`<${Waiting} label="Asking the cluster…" />`;
    return html`<${Empty} icon="connect" title="No connection"><p><${Prose} text=${error} /></p><//>`;
  };
  const isStale = status && connection === "lost";
  const staleness = `${error} This is the last that it reported; the page keeps trying, and any other node serves it too.`;
  return html`
    <${Header} current=${name} connection=${connection} />
    <main class=${classes(`view-${name}`, isStale && "stale")} tabindex="-1">
      <h1 class="unseen">${title}</h1>
      <div class="notices">
        ${isStale && html`<${Notice} kind="error" title="Disconnected" text=${staleness} />`}
        <${Failures} />
      </div>
      ${content()}
    </main>
  `;
}

document.documentElement.dataset.theme = read("theme") ?? "";
render(html`<${App} />`, /** @type {HTMLElement} */ (document.getElementById("app")));
onKeyForgotten(lock);
refresh();
