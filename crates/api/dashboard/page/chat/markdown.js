// A model's Markdown. Its HTML stays text, and its images become links, so that no answer can send a request.

import { html, useLayoutEffect, useMemo, useRef } from "../lib/ui.js";
import { Code } from "../parts/widgets.js";
import { Marked } from "../vendor/marked.js";
import purify from "../vendor/purify.js";
import { FORMULAS, opensFormula, typeset } from "./formulas.js";

/** @import { Token, TokenizerExtension } from "../vendor/marked.js" */

/** CommonMark reads the stars of `2*3*4` and `a**2 + b**2` as emphasis. @type {TokenizerExtension} */
const OPERATOR = {
  name: "operator",
  level: "inline",
  tokenizer(source, before) {
    const [raw] = /^\*\*?(?=[a-z\d(])/i.exec(source) ?? [];
    const followsOperand = raw && /[a-z\d)\]]/i.test(before.at(-1)?.raw.at(-1) ?? "");
    return followsOperand ? { type: "text", raw, text: raw } : undefined;
  },
};

const marked = new Marked({
  breaks: true,
  extensions: [OPERATOR, ...FORMULAS],
  tokenizer: {
    html: () => undefined,
    tag: () => undefined,
    // False leaves it to marked.
    lheading: (source) => (opensFormula(source) ? undefined : false),
    // One tilde means "about" or a range.
    del: (source) => (source.startsWith("~~") ? false : undefined),
  },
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
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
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
    // An element that has a direction is left out of its parent's guess, so only the outermost get one.
    for (const block of content.children) block.setAttribute("dir", "auto");
    typeset(content);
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
