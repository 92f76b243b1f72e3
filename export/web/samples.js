// The dialog that shows generated images.

import { createElement, createHandler, downloadBlob, encodeCanvas, getElement } from "./dom.js";
import { runJob } from "./worker_client.js";

const GRID_COLUMN_COUNTS = { photos: 4, drawings: 8 };
const MAX_SHARED_FILE_COUNT = 10; // Browsers share no more at once.

/**
 * Generates a square grid of samples, and opens the dialog.
 *
 * @param {object} model A generator's entry in site.json.
 * @param {string} label The name of the class.
 * @param {File[]} files Its examples.
 * @param {number} [seed]
 */
export async function showSamples(model, label, files, seed = 0) {
  if (!files.length) throw new Error(`Add an example to ${label} first.`);
  const columnCount = GRID_COLUMN_COUNTS[model.domain];
  const images = await runJob("generateSamples", model, files, columnCount ** 2, seed);
  const canvases = images.map((image) => {
    const canvas = createElement("canvas", { width: image.width, height: image.height });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  });
  const encodeSamples = () =>
    Promise.all(canvases.map((canvas, index) => encodeCanvas(canvas, `generated_${seed}_${index}.png`)));

  const dialog = getElement("generated");
  getElement("samples").style.setProperty("--columns", columnCount);
  getElement("samples").replaceChildren(...canvases);
  getElement("generated-title").textContent = `${label}, seed ${seed}`;
  getElement("more").onclick = createHandler(() => showSamples(model, label, files, seed + 1));
  getElement("save-samples").onclick = createHandler(async () => {
    downloadBlob(await runJob("packClasses", [[label, await encodeSamples()]]), `generated ${seed}.zip`);
  });
  getElement("share-samples").hidden = !navigator.canShare;
  getElement("share-samples").onclick = createHandler(async () => {
    await navigator.share({ files: (await encodeSamples()).slice(0, MAX_SHARED_FILE_COUNT) });
  });
  getElement("close-generated").onclick = () => dialog.close();
  if (!dialog.open) dialog.showModal();
}
