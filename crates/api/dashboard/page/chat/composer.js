// Where a message is typed, and where its images are chosen, pasted or dropped.

import { messageOf } from "../lib/api.js";
import { html, onSubmit, typed, useEffect, useLayoutEffect, useRef, useState } from "../lib/ui.js";
import { Icon } from "../parts/icon.js";
import { IconButton, Notice } from "../parts/widgets.js";
import { clearDraft, draftOf, setDraft } from "./drafts.js";
import { Pictures } from "./message.js";
import { readPicture, TYPES } from "./pictures.js";
import { chat, releasePictures } from "./state.js";

/** @import { Draft, Picture } from "../lib/types.js" */

/**
 * `onStop` is given while this tab writes an answer.
 * @param {{id: string, canSend: boolean, seesImages: boolean, onSend: (draft: Draft) => void, onStop?: () => void}} props
 */
export function Composer({ id, canSend, seesImages, onSend, onStop }) {
  const input = useRef(/** @type {HTMLTextAreaElement | null} */ (null));
  const chooser = useRef(/** @type {HTMLInputElement | null} */ (null));
  const [problem, setProblem] = useState("");
  const draft = () => draftOf(id);
  const { text, pictures } = draft();
  const change = (/** @type {Partial<Draft>} */ changes) => {
    setDraft(id, { ...draft(), ...changes });
    setProblem("");
    chat.set({});
  };
  useEffect(() => {
    // On a touch screen it would raise the keyboard.
    if (!matchMedia("(pointer: coarse)").matches) input.current?.focus();
  }, [id]);
  useLayoutEffect(() => {
    if (!input.current) return;
    input.current.style.height = "auto";
    input.current.style.height = `${input.current.scrollHeight}px`;
  }, [text]);

  const isEmpty = () => !draft().text.trim() && !draft().pictures.length;
  const submit = () => {
    if (!canSend || onStop || isEmpty()) return;
    const sent = { ...draft(), text: draft().text.trim() };
    clearDraft(id);
    setProblem("");
    onSend(sent);
  };
  // The button changes its meaning at the first click of a double click.
  const onClick = (/** @type {MouseEvent} */ event) => event.detail > 1 && event.preventDefault();
  const attach = async (/** @type {Event} */ event, /** @type {FileList | null | undefined} */ files) => {
    if (!files?.length) return;
    event.preventDefault();
    if (!seesImages) return setProblem("This model sees no images. Choose one that does.");
    try {
      const added = await Promise.all([...files].map(readPicture));
      change({ pictures: [...draft().pictures, ...added] });
    } catch (error) {
      setProblem(messageOf(error));
    }
    if (chooser.current) chooser.current.value = "";
  };
  const remove = (/** @type {Picture} */ picture) => {
    change({ pictures: pictures.filter((one) => one.id !== picture.id) });
    releasePictures([picture]);
  };
  const onKeyDown = (/** @type {KeyboardEvent} */ event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit();
  };
  // Office programs put a picture of copied text beside that text.
  const onPaste = (/** @type {ClipboardEvent} */ event) =>
    event.clipboardData?.getData("text/plain") || attach(event, event.clipboardData?.files);
  return html`<form
    class="composer"
    onSubmit=${onSubmit(onStop ?? submit)}
    onDragOver=${(/** @type {DragEvent} */ event) => event.dataTransfer?.types.includes("Files") && event.preventDefault()}
    onDrop=${(/** @type {DragEvent} */ event) => attach(event, event.dataTransfer?.files)}
  >
    ${problem && html`<${Notice} kind="error" text=${problem} />`}
    <${Pictures} pictures=${pictures} onRemove=${remove} />
    <input type="file" hidden multiple accept=${TYPES.join()} ref=${chooser} onChange=${(/** @type {Event} */ event) => attach(event, chooser.current?.files)} />
    ${seesImages && html`<${IconButton} icon="image" label="Add images" onClick=${() => chooser.current?.click()} />`}
    <textarea
      ref=${input}
      rows="1"
      dir="auto"
      aria-label="Message"
      placeholder="Send a message"
      value=${text}
      onInput=${(/** @type {Event} */ event) => change({ text: typed(event) })}
      onKeyDown=${onKeyDown}
      onPaste=${onPaste}
    />
    <button type="submit" class="button primary" aria-label=${onStop ? "Stop" : "Send"} disabled=${!onStop && (!canSend || isEmpty())} onClick=${onClick}>
      <${Icon} name=${onStop ? "stop" : "send"} />
    </button>
  </form>`;
}
