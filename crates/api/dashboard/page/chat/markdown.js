// A model's Markdown. Its HTML stays text, and its images become links, so that no answer can send a request.

import { html, useLayoutEffect, useMemo, useRef } from "../lib/ui.js";
import { Code } from "../parts/widgets.js";
import { Marked } from "../vendor/marked.js";
import purify from "../vendor/purify.js";

/** @import { Token } from "../vendor/marked.js" */

const marked = new Marked({
  breaks: true,
  tokenizer: { html: () => undefined, tag: () => undefined },
  renderer: {
    image(image) {
      const tokens = [{ type: "text", raw: image.text, text: image.text || image.href }];
      return this.link({ ...image, type: "link", tokens });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

const ALLOWED = {
  ALLOWED_TAGS:
    "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "href", "start", "title"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(?:https?|mailto):/i,
};

/** @param {{token: Token, definitions: number}} props */
function Block({ token, definitions }) {
  const element = useRef(/** @type {HTMLElement | null} */ (null));
  useLayoutEffect(() => {
    const content = purify.sanitize(marked.parser([token]), { ...ALLOWED, RETURN_DOM_FRAGMENT: true });
    if (!content) return;
    for (const link of content.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
    element.current?.replaceChildren(content);
  }, [token.raw, definitions]);
  return html`<div ref=${element} />`;
}

/** Each block is drawn apart, so that a selection in an earlier one outlasts the next token. @param {{text: string}} props */
export function Markdown({ text }) {
  return useMemo(() => {
    const tokens = marked.lexer(text);
    const definitions = Object.keys(tokens.links).length;
    const block = (/** @type {Token} */ token) =>
      token.type === "code" ? html`<${Code} text=${token.text} />` : html`<${Block} ...${{ token, definitions }} />`;
    return html`<div class="markdown">${tokens.filter(({ type }) => type !== "space" && type !== "def").map(block)}</div>`;
  }, [text]);
}
