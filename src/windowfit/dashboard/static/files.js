// Opens and saves files, and writes to the clipboard.

import { createButton, h, showToast } from "./dom.js";

const MAX_FILE_MEGABYTES = 46; // Its base64 encoding is just within the server's body limit.
const MEGABYTE = 2 ** 20;
const OBJECT_URL_LIFETIME_MS = 60_000;

/** Reads `file` with a `FileReader` method. `readAsText` respects a byte-order mark, which `File.text` does not. */
export function readFile(file, methodName) {
  return new Promise((resolve, reject) => {
    if (file.size > MAX_FILE_MEGABYTES * MEGABYTE) {
      throw new Error(`The dashboard opens files of up to ${MAX_FILE_MEGABYTES} MB. Use the command line.`);
    }
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader[methodName](file);
  });
}

export function createFilePicker(text, onOpen, properties) {
  const input = h("input", { type: "file", hidden: true, ...properties });
  input.onchange = () => {
    if (input.files.length) onOpen([...input.files]);
    input.value = "";
  };
  return [createButton(text, () => input.click()), input];
}

/** Calls `onOpen` with the files that are dropped on `element`, and returns `element`. */
export function acceptDrops(element, onOpen) {
  element.ondragover = (event) => element.classList.toggle("drag-over", event.dataTransfer.types.includes("Files"));
  element.ondragleave = () => element.classList.remove("drag-over");
  element.ondrop = (event) => {
    element.classList.remove("drag-over");
    if (event.dataTransfer.files.length) onOpen([...event.dataTransfer.files]);
  };
  return element;
}

export function downloadText(fileName, text) {
  const href = URL.createObjectURL(new Blob([text]));
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
}

/** Copies `text`, or downloads it as `fileName` if there is no clipboard access, as on plain HTTP to a remote host. */
export async function copyText(fileName, text, message = `Copied ${fileName}`) {
  try {
    await navigator.clipboard.writeText(text);
    showToast(message);
  } catch {
    downloadText(fileName, text);
  }
}
