// The images of conversations. They are too large for `localStorage`, so a message has only their ids.

import { RETRY_MS } from "../lib/storage.js";
import { newId } from "./conversations.js";

/** @import { Picture } from "../lib/types.js" */

export const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MOST_MIB = 20;
const STORE = "pictures";

/** Data URLs by id, of those that are not stored. @type {Map<string, string>} */
const unstored = new Map();

/**
 * @param {IDBTransactionMode} mode
 * @param {(store: IDBObjectStore) => IDBRequest} work
 * @returns {Promise<any>}
 */
const transact = (mode, work) =>
  new Promise((resolve, reject) => {
    const opening = indexedDB.open("pyrosome");
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE);
    opening.onerror = reject;
    opening.onsuccess = () => {
      const transaction = opening.result.transaction(STORE, mode);
      const request = work(transaction.objectStore(STORE));
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = reject;
      opening.result.close();
    };
  });

/**
 * Keeps a file until it is erased.
 * @param {File} file
 * @returns {Promise<Picture>}
 */
export async function readPicture(file) {
  if (!TYPES.includes(file.type)) throw new Error(`${file.name} is no PNG, JPEG, WebP or GIF file.`);
  if (file.size > MOST_MIB << 20) throw new Error(`${file.name} is larger than ${MOST_MIB} MiB. Scale it down.`);
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    Object.assign(reader, { onload: resolve, onerror: () => reject(reader.error) }).readAsDataURL(file);
  });
  const id = newId();
  unstored.set(id, String(reader.result));
  await keepPicture(id);
  return { id, name: file.name };
}

/** @param {Picture} picture */
export const isStored = ({ id }) => !unstored.has(id);

/**
 * Tries until the browser has room, or the image is erased.
 * @param {string} id
 */
async function keepPicture(id) {
  if (!unstored.has(id)) return;
  const url = unstored.get(id);
  await transact("readwrite", (store) => store.put(url, id)).then(
    () => unstored.delete(id),
    () => setTimeout(() => keepPicture(id), RETRY_MS),
  );
}

/**
 * Undefined if the browser has lost it.
 * @param {Picture} picture
 * @returns {Promise<string | undefined>}
 */
export const urlOf = async ({ id }) =>
  unstored.get(id) ?? transact("readonly", (store) => store.get(id)).catch(() => {});

/** @param {Picture} picture */
export function erasePicture({ id }) {
  unstored.delete(id);
  transact("readwrite", (store) => store.delete(id)).catch(() => {});
}
