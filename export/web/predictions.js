// Shows the predictions for the latest queries. They are updated whenever the examples change.

import { createElement, getElement, getObjectUrl } from "./dom.js";
import { runJob } from "./worker_client.js";

let queries = [];
let lastRender = Promise.resolve();

/**
 * Replaces the queries, and shows their predictions.
 *
 * @param {import("./project.js").Project} project
 * @param {(File | ImageBitmap)[]} sources Files, or one frame of the pad or the camera. A frame is closed.
 */
export async function setQueries(project, sources) {
  if (!project.classifier) return;
  // A later call replaces `queries` while this one is still reading its sources.
  const newQueries = [];
  queries = newQueries;
  for (const source of sources) {
    newQueries.push(await readQuery(project.classifier, source));
    source.close?.();
  }
  await renderPredictions(project);
}

/**
 * Classifies the queries again. Calls are serialized, because the worker holds a single task.
 *
 * @param {import("./project.js").Project} project
 * @returns {Promise<void>} Resolves when the predictions are shown.
 */
export function renderPredictions(project) {
  const render = async () => {
    const renderedQueries = queries;
    const rows = [];
    for (const { file, features, errorMessage } of renderedQueries) {
      const content = errorMessage ? [errorMessage] : formatPrediction(await project.predict(features));
      const thumbnail = file ? [createElement("img", { src: getObjectUrl(file), alt: file.name })] : [];
      rows.push(createElement("div", { className: "row" }, ...thumbnail, ...content));
    }
    if (renderedQueries === queries) getElement("predictions").replaceChildren(...rows);
  };
  lastRender = lastRender.then(render, render);
  return lastRender;
}

async function readQuery(classifier, source) {
  const file = source instanceof File ? source : null;
  try {
    return { file, features: await runJob("readImage", classifier, source) };
  } catch (error) {
    return { file, errorMessage: `Cannot use ${file?.name ?? "this"}: ${error.message}.` };
  }
}

function formatPrediction(prediction) {
  if (!prediction) return ["Give two classes an example each."];
  const { label, probability, isKnown } = prediction;
  if (!isKnown) return [createElement("b", {}, "None of these"), `The closest is ${label}.`];
  return [createElement("b", {}, `${label}: ${(100 * probability).toFixed(0)}%`)];
}
