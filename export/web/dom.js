// DOM helpers.

const JPEG_QUALITY = 0.92;
const DOWNLOAD_URL_LIFETIME_MS = 60_000;
const objectUrls = new WeakMap();

/**
 * @param {string} id
 * @returns {HTMLElement | null}
 */
export function getElement(id) {
  return document.getElementById(id);
}

/**
 * @param {string} tag
 * @param {object} properties Assigned to the element.
 * @param {...(Node | string)} children A string becomes text, never markup.
 * @returns {HTMLElement}
 */
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** @param {string} message Replaces the text of the status bar. */
export function setStatus(message) {
  getElement("status").textContent = message;
}

/**
 * Wraps an action as an event handler that reports its outcome in the status bar.
 *
 * @param {(event: Event) => any} action If it returns a string or throws, that message is shown.
 * @returns {(event: Event) => Promise<void>}
 */
export function createHandler(action) {
  return async (event) => {
    try {
      const result = await action(event);
      if (typeof result === "string") setStatus(result);
    } catch (error) {
      setStatus(error.message);
    }
  };
}

/**
 * Like `createHandler`, for a file input. The input is reset, so the same file can be chosen again.
 *
 * @param {(files: File[]) => any} action Not called for an empty selection.
 * @returns {(event: Event) => Promise<void>}
 */
export function createFileHandler(action) {
  return createHandler(({ target }) => {
    const files = [...target.files];
    target.value = "";
    return files.length ? action(files) : undefined;
  });
}

/**
 * @param {Blob} blob
 * @returns {string} A URL, which is the same in every call with that blob.
 */
export function getObjectUrl(blob) {
  if (!objectUrls.has(blob)) objectUrls.set(blob, URL.createObjectURL(blob));
  return objectUrls.get(blob);
}

/**
 * Has the browser save a blob as a file.
 *
 * @param {Blob} blob
 * @param {string} fileName
 */
export function downloadBlob(blob, fileName) {
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_URL_LIFETIME_MS);
}

/**
 * Encodes the canvas as it is at the time of the call.
 *
 * @param {HTMLCanvasElement} canvas
 * @param {string} fileName
 * @param {string} [type] The MIME type.
 * @returns {Promise<File>}
 */
export async function encodeCanvas(canvas, fileName, type = "image/png") {
  const blob = await new Promise((resolve) => canvas.toBlob(resolve, type, JPEG_QUALITY));
  return new File([blob], fileName, { type });
}
