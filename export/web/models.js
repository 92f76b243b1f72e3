// Runs a tfsgen export's static TFLite file with LiteRT.js. An image is a Uint8Array of shape
// [size, size, channels], as `prepare` in images.js returns it.

import { Tensor, loadAndCompile, loadLiteRt } from "./litert.js";
import { sampleNormal } from "./noise.js";

/**
 * Starts LiteRT.js. Call it once, before `load`.
 *
 * @param {string} directoryUrl The directory of its WebAssembly builds, with a trailing slash.
 * @returns {Promise<string[]>} The URLs of the build that it selected for this browser.
 */
export async function startRuntime(directoryUrl) {
  const selectedUrls = [];
  const locateFile = (fileName) => {
    selectedUrls.push(directoryUrl + fileName, directoryUrl + fileName.replace(/wasm$/, "js"));
    return directoryUrl + fileName;
  };
  globalThis.Module = { locateFile };
  await loadLiteRt(directoryUrl);
  return selectedUrls;
}

/**
 * Loads a model.
 *
 * @param {string} directoryUrl A directory with manifest.json, static.tflite and any ink.tflite.
 * @returns {Promise<Generator | Classifier>} Its `manifest.image` is the `spec` that `prepare` takes.
 */
export async function load(directoryUrl) {
  const manifest = await (await fetch(`${directoryUrl}/manifest.json`)).json();
  const compileFile = (fileName) => loadAndCompile(`${directoryUrl}/${fileName}`, { accelerator: "wasm" });
  Object.assign(manifest.image, {
    filter: manifest.filter,
    background: manifest.background,
    white_levels: manifest.white_levels,
    literal_levels: manifest.config.literal_levels ?? true,
    strokeExtractor: manifest.ink && new StrokeExtractor(manifest.ink, await compileFile("ink.tflite")),
  });
  const ModelClass = manifest.kind === "generator" ? Generator : Classifier;
  return new ModelClass(manifest, await compileFile(manifest.static.file));
}

/** Takes [typed array, shape] by input name, and returns typed arrays by output name. */
async function runSignature(compiledModel, signature, arrays) {
  const inputs = Object.fromEntries(
    Object.entries(arrays).map(([name, [values, shape]]) => [name, new Tensor(values, shape)]),
  );
  const outputs = await compiledModel.run(signature, inputs);
  const results = Object.entries(outputs).map(([name, tensor]) => [name, tensor.toTypedArray().slice()]);
  for (const tensor of [...Object.values(inputs), ...Object.values(outputs)]) tensor.delete();
  return Object.fromEntries(results);
}

const createScalarInput = (value) => [Float32Array.of(value), [1]];

/** The signatures of ink.tflite. Their images are greyscale. */
class StrokeExtractor {
  constructor(settings, compiledModel) {
    this.precheckSize = settings.glance;
    this.canvasSize = settings.canvas;
    this.lightLevel = settings.light;
    this.maxPhotoScore = settings.most_clutter;
    this.strokeWidth = createScalarInput(settings.stroke);
    this.compiledModel = compiledModel;
  }

  /** Whether an image, padded and resized to `precheckSize`, needs no stroke extraction. */
  async isClean(pixels) {
    const inputs = { plain: [pixels, [this.precheckSize, this.precheckSize]], stroke: this.strokeWidth };
    const { clean } = await runSignature(this.compiledModel, "is_clean", inputs);
    return clean[0] > 0;
  }

  /** Redraws the strokes of an image that was stretched to `canvasSize`. */
  async extract(pixels, aspectRatio) {
    const { drawing, found, clutter } = await runSignature(this.compiledModel, "find_ink", {
      canvas: [pixels, [this.canvasSize, this.canvasSize]],
      aspect: createScalarInput(aspectRatio),
      stroke: this.strokeWidth,
    });
    return { drawing, hasStrokes: found[0] > 0, photoScore: clutter[0] };
  }
}

class Model {
  constructor(manifest, compiledModel) {
    this.manifest = manifest;
    this.compiledModel = compiledModel;
  }

  /** Takes and returns typed arrays by name. The manifest has their shapes. */
  runSignature(signature, arrays) {
    const inputSpecs = Object.entries(this.manifest.static.signatures[signature].inputs);
    const inputs = inputSpecs.map(([name, { shape }]) => [name, [arrays[name], shape]]);
    return runSignature(this.compiledModel, signature, Object.fromEntries(inputs));
  }
}

class Generator extends Model {
  /**
   * Generates images of the class that the examples show.
   *
   * @param {Uint8Array[]} examples From 1 to `manifest.static.max_shots` images.
   * @param {number} count
   * @param {number} seed The same seed gives the same images as in Python.
   * @returns {Promise<Uint8Array[]>} `count` images.
   */
  async generate(examples, count, seed) {
    const { image: spec, noise: noiseSpec, static: { max_shots: maxShots, batch: batchSize } } = this.manifest;
    if (!examples.length || examples.length > maxShots) {
      throw new RangeError(`This export takes 1 to ${maxShots} examples, got ${examples.length}.`);
    }
    const imageLength = spec.size ** 2 * spec.channels;
    const images = new Uint8Array(maxShots * imageLength);
    for (const [index, example] of examples.entries()) images.set(example, index * imageLength);
    const mask = new Float32Array(maxShots).fill(1, 0, examples.length);
    const encodings = await this.runSignature("encode", { images });
    const results = [];
    for (let start = 0; start < count; start += batchSize) {
      const noise = sampleNormal(seed, batchSize, noiseSpec.size, start);
      const { samples } = await this.runSignature("decode", { ...encodings, mask, noise });
      for (let index = 0; index < Math.min(batchSize, count - start); index++) {
        results.push(samples.subarray(index * imageLength, (index + 1) * imageLength));
      }
    }
    return results;
  }
}

class Classifier extends Model {
  /**
   * @param {Uint8Array} image
   * @returns {Promise<Float32Array>} Its features.
   */
  async embed(image) {
    return (await this.runSignature("embed", { images: image })).features;
  }

  /**
   * Adapts to a support set.
   *
   * @param {Uint8Array[][]} imagesByClass
   * @returns {Promise<(query: Uint8Array) => Promise<Float32Array>>} Gives each class's probability.
   */
  async adapt(imagesByClass) {
    const embedImages = (images) => Array.fromAsync(images, (image) => this.embed(image));
    const classifyFeatures = await this.adaptFeatures(await Array.fromAsync(imagesByClass, embedImages));
    return async (query) => classifyFeatures(await this.embed(query));
  }

  /**
   * Like `adapt`, on the results of `embed`.
   *
   * @param {Float32Array[][]} featuresByClass
   * @returns {Promise<(query: Float32Array) => Promise<Float32Array>>} Gives each class's probability.
   */
  async adaptFeatures(featuresByClass) {
    const { ways, shots, suffix } = this.#selectTaskShape(featuresByClass);
    const state = await this.runSignature(`adapt_features${suffix}`, packSupportSet(featuresByClass, ways, shots));
    return async (query) => {
      const { probabilities } = await this.runSignature(`classify_features${suffix}`, { ...state, features: query });
      return probabilities.slice(0, featuresByClass.length);
    };
  }

  /** Returns the first of the export's static shapes that holds the support set. */
  #selectTaskShape(featuresByClass) {
    const { ways: requiredWays, shares_rows: canAverageExamples, static: { tasks: shapes } } = this.manifest;
    const classCount = featuresByClass.length;
    if (requiredWays ? classCount !== requiredWays : classCount < 2) {
      throw new RangeError(`Teach it ${requiredWays ?? "at least 2"} classes first.`);
    }
    const shape = shapes.find(({ ways }) => ways >= classCount);
    if (!shape) throw new RangeError(`This model takes up to ${shapes.at(-1).ways} classes.`);
    if (!canAverageExamples && featuresByClass.some((classFeatures) => classFeatures.length > shape.shots)) {
      throw new RangeError(`This model takes up to ${shape.shots} images a class.`);
    }
    return shape;
  }
}

/**
 * Returns `features` [ways, shots, feature size] and `mask` [ways, shots]. If a class has more than
 * `shots` examples, a row is the mean of several, and its mask is their count.
 */
function packSupportSet(featuresByClass, ways, shots) {
  const featureSize = featuresByClass[0][0].length;
  const features = new Float32Array(ways * shots * featureSize);
  const mask = new Float32Array(ways * shots);
  for (const [classIndex, classFeatures] of featuresByClass.entries()) {
    for (const [exampleIndex, example] of classFeatures.entries()) {
      const row = classIndex * shots + (exampleIndex % shots);
      const runningMean = features.subarray(row * featureSize);
      mask[row] += 1;
      for (let index = 0; index < featureSize; index++) {
        runningMean[index] += (example[index] - runningMean[index]) / mask[row];
      }
    }
  }
  return { features, mask };
}
