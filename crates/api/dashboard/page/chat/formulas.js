// LaTeX in an answer. Markdown leaves it alone, and Temml turns it into MathML.

import temml from "../vendor/temml.js";

/** @import { TokenizerAndRendererExtension, Tokens } from "../vendor/marked.js" */

const DISPLAY = String.raw`\$\$(?<dollars>(?:[^$\\]|\\[^])+)\$\$|\\\[(?<brackets>[^]+?)\\\]`;
// Pandoc's rule, which keeps "$5 or $10" as it is: no space inside the dollars, and no digit after them.
const INLINE = String.raw`\$(?!\s)(?<dollar>(?:[^$\\\n\x60]|\\.)*?(?:[^$\\\s\x60]|\\.))\$(?!\d)|\\\((?<parentheses>[^]+?)\\\)`;
const ANY = new RegExp(`^(?:${DISPLAY}|${INLINE})`);
const OPENING_LINE = /\n(?:\$\$|\\\[) *\n/;
const OPTIONS = { throwOnError: true, maxSize: /** @type {[number, number]} */ ([20, 200]) };

/** @param {Tokens.Generic} token */
const renderer = ({ raw }) => `<code class="tex">${raw.replaceAll("&", "&amp;").replaceAll("<", "&lt;")}</code>`;

/**
 * @param {"block" | "inline"} level
 * @param {RegExp} opening Where the text before it has to end.
 * @param {RegExp} whole
 * @returns {TokenizerAndRendererExtension}
 */
const extension = (level, opening, whole) => ({
  name: `${level}Formula`,
  level,
  start: (source) => opening.exec(source)?.index,
  tokenizer(source) {
    const [raw] = whole.exec(source) ?? [];
    return raw ? { type: `${level}Formula`, raw } : undefined;
  },
  renderer,
});

/** A formula on lines of its own is a block, since a line of it may look like a list or a heading's underline. */
export const FORMULAS = [
  extension("block", OPENING_LINE, new RegExp(`^ {0,3}(?:${DISPLAY}) *(?=\n|$)`)),
  extension("inline", /\$|\\[([]/, ANY),
];

/** Whether a formula opens before the first line that would underline a heading. @param {string} source */
export const opensFormula = (source) => OPENING_LINE.test(`${source.split(/\n *[=-]* *(?:\n|$)/, 1)}\n`);

/** One that cannot be read stays in view as it was written. @param {DocumentFragment} content */
export function typeset(content) {
  for (const source of content.querySelectorAll("code.tex")) {
    const { dollars, brackets, dollar, parentheses } = ANY.exec(source.textContent.trim())?.groups ?? {};
    const [formula, displayMode] = [document.createElement("span"), !!(dollars ?? brackets)];
    formula.className = displayMode ? "formula display" : "formula";
    try {
      temml.render(dollars ?? brackets ?? dollar ?? parentheses, formula, { ...OPTIONS, displayMode });
      source.replaceWith(formula);
    } catch {}
  }
}
