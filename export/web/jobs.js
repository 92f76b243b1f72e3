// The functions that the page calls in its worker. A `model` is an entry of site.json's `models`.

import { prepare, toImageData } from "./images.js";
import { load, startRuntime } from "./models.js";
import { fitOpenSetDetector } from "./open_set.js";

export { packClasses, unpackClasses } from "./archive.js";
export { compressForStorage } from "./images.js";

const loadedModels = new Map(); // By the URL of their directory.
let runtimeFilesPromise;
let currentTask;

const getLoadedModel = (model) => loadedModels.get(model.folder);
const prepareImage = (model, source) => prepare(source, getLoadedModel(model).manifest.image);

/**
 * Starts LiteRT.js and loads the models, each only once.
 *
 * @param {string} runtimeUrl The directory of LiteRT.js's WebAssembly builds.
 * @param {object[]} models
 * @returns {Promise<string[]>} The runtime's files that this browser uses.
 */
export async function loadModels(runtimeUrl, models) {
  runtimeFilesPromise ??= startRuntime(runtimeUrl);
  const runtimeFiles = await runtimeFilesPromise;
  for (const model of models) {
    if (!loadedModels.has(model.folder)) loadedModels.set(model.folder, await load(model.folder));
  }
  return runtimeFiles;
}

/**
 * Checks that a model can use an image, and embeds it if the model is a classifier.
 *
 * @param {object} model
 * @param {Blob | ImageBitmap} source
 * @returns {Promise<Float32Array | null>} The features, or null for a generator.
 */
export async function readImage(model, source) {
  const pixels = await prepareImage(model, source);
  return model.kind === "classifier" ? getLoadedModel(model).embed(pixels) : null;
}

/**
 * Adapts a classifier to a support set, which replaces the task that `classifyFeatures` uses.
 *
 * @param {object} model
 * @param {Float32Array[][]} featuresByClass The results of `readImage`, for each class.
 */
export async function adaptClassifier(model, featuresByClass) {
  const getMainFeatures = (features) => features.slice(...model.main_features);
  const isKnown = fitOpenSetDetector(featuresByClass.map((classFeatures) => classFeatures.map(getMainFeatures)));
  const computeProbabilities = await getLoadedModel(model).adaptFeatures(featuresByClass);
  currentTask = async (features) => ({
    probabilities: await computeProbabilities(features),
    isKnown: isKnown(getMainFeatures(features)),
  });
}

/**
 * Classifies a query with the latest task.
 *
 * @param {Float32Array} features The result of `readImage`.
 * @returns {Promise<{probabilities: Float32Array, isKnown: boolean}>} `isKnown` is false for "none of these".
 */
export function classifyFeatures(features) {
  return currentTask(features);
}

/**
 * Generates images of one class.
 *
 * @param {object} model
 * @param {File[]} files The examples. Only the last `max_shots` are used.
 * @param {number} count
 * @param {number} seed
 * @returns {Promise<ImageData[]>}
 */
export async function generateSamples(model, files, count, seed) {
  const generator = getLoadedModel(model);
  const latestFiles = files.slice(-generator.manifest.static.max_shots);
  const examples = await Array.fromAsync(latestFiles, (file) => prepareImage(model, file));
  const samples = await generator.generate(examples, count, seed);
  return samples.map((pixels) => toImageData(pixels, generator.manifest.image));
}
