// Turns an image into a model's input, as the manifest describes. A canvas's own scaling differs
// between browsers, so the final resize is implemented here.

/**
 * @typedef {object} Raster 8-bit pixels, as [height, width, channels].
 * @property {Uint8Array | Uint8ClampedArray} data
 * @property {number} width
 * @property {number} height
 * @property {number} channels
 */

// Phones cannot allocate a canvas as large as their own photos. Letting the browser downsample to
// this multiple of the model's size changes the result by about one grey level.
const MAX_OVERSAMPLING = 32;
const MAX_CANVAS_SIZE = 2048;
// The "auto" background is black if, on white, every channel of every pixel is above this.
const LIGHT_LEVEL = 160;
const MAX_THUMBNAIL_SCALE = 2; // Of the model's size.
const MAX_STORED_SIZE = 1024;
const MAX_STORED_BYTES = 300_000;
const JPEG_QUALITY = 0.92;
const PNG_BIT_DEPTH_OFFSET = 24;
// A browser keeps the high byte of a 16-bit PNG. These are white in 12, 14 and 16-bit data.
const HIGH_BYTE_WHITE_LEVELS = [15, 16, 63, 64, 255];
const FILTERS = {
  bilinear: { radius: 1, computeWeight: (distance) => 1 - distance },
  bicubic: {
    radius: 2,
    // Keys' kernel with a = -0.5, as in Pillow.
    computeWeight: (distance) =>
      distance < 1 ? (1.5 * distance - 2.5) * distance ** 2 + 1 : -0.5 * (distance - 1) * (distance - 2) ** 2,
  },
};

/**
 * Preprocesses an image for a model.
 *
 * @param {Blob | ImageBitmap | HTMLCanvasElement} source
 * @param {object} spec A loaded model's `manifest.image`. For `fit: "ink"` it holds the stroke extractor.
 * @returns {Promise<Uint8Array>} [size, size, channels].
 * @throws {Error} If the image cannot be decoded, or if a drawing model gets a photo or a blank image.
 */
export async function prepare(source, spec) {
  const bitmap = await decodeImage(source, spec.literal_levels);
  try {
    const computeGain = spec.literal_levels ? () => 1 : await createGainFunction(source, spec.white_levels);
    const rasterizeOn = (background, channels) => rasterize(bitmap, spec, background, channels, computeGain);
    const raster =
      spec.fit === "ink" ? await extractStrokes(rasterizeOn, spec) : rasterizeOn(spec.background ?? "auto", spec.channels);
    const { data } = fitToSquare(raster, spec.size, spec.fit, spec.filter);
    if (raster.channels === spec.channels) return data;
    return Uint8Array.from({ length: 3 * data.length }, (_, index) => data[Math.floor(index / 3)]);
  } finally {
    bitmap.close();
  }
}

/** Applies the EXIF orientation, and converts to sRGB unless `ignoresProfile`. */
async function decodeImage(source, ignoresProfile) {
  try {
    return await createImageBitmap(source, { colorSpaceConversion: ignoresProfile ? "none" : "default" });
  } catch (cause) {
    throw new Error("this browser cannot read it", { cause });
  }
}

/**
 * Returns a function from the largest decoded value to the factor that scales white to 255.
 * A 16-bit image has the white level of the model's training data, if that was 16-bit too.
 */
async function createGainFunction(source, [storedWhiteLevel] = []) {
  const header = source instanceof Blob ? await source.slice(0, PNG_BIT_DEPTH_OFFSET + 1).bytes() : [];
  const is16BitPng = String.fromCharCode(...header.slice(1, 4)) === "PNG" && header[PNG_BIT_DEPTH_OFFSET] === 16;
  if (!is16BitPng) return (maxLevel) => (maxLevel === 1 ? 255 : 1); // A mask holds 0 and 1.
  return (maxLevel) => {
    const minWhiteLevel = storedWhiteLevel ? Math.floor(storedWhiteLevel / 256) : maxLevel;
    if (minWhiteLevel < HIGH_BYTE_WHITE_LEVELS[0]) throw new Error("it uses too few of its 16 bits; save it with 8");
    if (storedWhiteLevel) return 255 / minWhiteLevel;
    return 255 / HIGH_BYTE_WHITE_LEVELS.find((whiteLevel) => whiteLevel >= minWhiteLevel);
  };
}

/**
 * Returns an opaque `Raster`, downsampled if the bitmap is far larger than the model needs.
 * `background` is "white", "black" or "auto".
 */
function rasterize(bitmap, { size, fit }, background, channels, computeGain) {
  const maxSize = Math.min(size * MAX_OVERSAMPLING, MAX_CANVAS_SIZE);
  const context = createScaledContext(bitmap, maxSize / getSquareSize(bitmap, fit), { willReadFrequently: true });
  const { width, height } = context.canvas;
  let rgba = compositeOnBackground(context, bitmap, background === "auto" ? "white" : background);
  if (background === "auto" && rgba.every((level) => level > LIGHT_LEVEL)) {
    rgba = compositeOnBackground(context, bitmap, "black"); // This leaves an opaque image as it is.
  }
  const data = new Uint8ClampedArray(width * height * channels);
  let maxLevel = 0;
  for (let sourceIndex = 0, targetIndex = 0; sourceIndex < rgba.length; sourceIndex += 4) {
    const red = rgba[sourceIndex];
    const green = rgba[sourceIndex + 1];
    const blue = rgba[sourceIndex + 2];
    maxLevel = Math.max(maxLevel, red, green, blue);
    if (channels === 1) {
      data[targetIndex++] = 0.299 * red + 0.587 * green + 0.114 * blue; // ITU-R BT.601 luma.
    } else {
      data[targetIndex++] = red;
      data[targetIndex++] = green;
      data[targetIndex++] = blue;
    }
  }
  const gain = computeGain(maxLevel);
  return { data: gain === 1 ? data : data.map((level) => level * gain), width, height, channels };
}

/** Returns the context of a canvas that holds the bitmap at `scale`, or at its own size if that is above 1. */
function createScaledContext(bitmap, scale, options) {
  const [width, height] = [bitmap.width, bitmap.height].map((length) => Math.ceil(length * Math.min(1, scale)));
  const context = new OffscreenCanvas(width, height).getContext("2d", options);
  context.imageSmoothingQuality = "high";
  return context;
}

/** Returns RGBA values at the size of the context's canvas. */
function compositeOnBackground(context, bitmap, colour) {
  const { width, height } = context.canvas;
  context.fillStyle = colour;
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return context.getImageData(0, 0, width, height).data;
}

/** The side of the square that `fit` crops from an image, or pads it to. */
function getSquareSize({ width, height }, fit) {
  return fit === "crop" ? Math.min(width, height) : Math.max(width, height);
}

/** Returns a clean greyscale drawing unchanged, and the redrawn strokes of any other. */
async function extractStrokes(rasterizeOn, { size, strokeExtractor }) {
  const { precheckSize, canvasSize, lightLevel, maxPhotoScore } = strokeExtractor;
  const raster = rasterizeOn("white", 1);
  if (await strokeExtractor.isClean(fitToSquare(raster, precheckSize, "pad").data)) return raster;
  const isBlankOnWhite = raster.data.every((level) => level > lightLevel);
  const canvas = fitToSquare(isBlankOnWhite ? rasterizeOn("black", 1) : raster, canvasSize, "stretch").data;
  const { drawing, hasStrokes, photoScore } = await strokeExtractor.extract(canvas, raster.width / raster.height);
  const isPhoto = photoScore > maxPhotoScore;
  // In a thumbnail, strokes cover as much of the image as a photo's edges do.
  if (isPhoto && Math.max(raster.width, raster.height) <= MAX_THUMBNAIL_SCALE * size) return raster;
  if (isPhoto || !hasStrokes) throw new Error("it is blank or a photo, not a line drawing");
  const drawingSize = Math.sqrt(drawing.length);
  return { data: drawing, width: drawingSize, height: drawingSize, channels: 1 };
}

/** Stretches, centre-crops or pads a `Raster` to a square, and resizes it with antialiasing. */
function fitToSquare(raster, size, fit, filter = "bilinear") {
  const { data, width, height, channels } = raster;
  const [horizontalKernels, verticalKernels] = [width, height].map((length) => {
    const span = fit === "stretch" ? length : getSquareSize(raster, fit);
    return computeKernels(Math.trunc((length - span) / 2), span, size, FILTERS[filter]);
  });
  const pixels = new Uint8ClampedArray(size * size * channels);
  const resizedRows = new Uint8ClampedArray(height * size);
  for (let channel = 0; channel < channels; channel++) {
    const paddingLevel = computeCornerMean(raster, channel);
    for (let y = 0; y < height; y++) {
      const rowOffset = y * width * channels + channel;
      for (let x = 0; x < size; x++) {
        resizedRows[y * size + x] = applyKernel(horizontalKernels[x], data, rowOffset, channels, width, paddingLevel);
      }
    }
    for (let y = 0; y < size; y++) {
      for (let x = 0; x < size; x++) {
        const level = applyKernel(verticalKernels[y], resizedRows, x, size, height, paddingLevel);
        pixels[(y * size + x) * channels + channel] = level;
      }
    }
  }
  return { data: new Uint8Array(pixels.buffer), width: size, height: size, channels };
}

function computeCornerMean({ data, width, height, channels }, channel) {
  const cornerIndices = [0, width - 1, (height - 1) * width, height * width - 1];
  return Math.round(cornerIndices.reduce((sum, index) => sum + data[index * channels + channel], 0) / 4);
}

/** For each output pixel, the index of the first input pixel that it reads, and the weights from there on. */
function computeKernels(inputStart, inputLength, outputLength, { radius, computeWeight }) {
  const scale = inputLength / outputLength;
  const kernelScale = Math.max(scale, 1); // Widening the kernel is the antialiasing.
  const support = radius * kernelScale;
  return Array.from({ length: outputLength }, (_, outputIndex) => {
    const center = (outputIndex + 0.5) * scale;
    const firstIndex = Math.max(0, Math.floor(center - support));
    const length = Math.min(inputLength, Math.ceil(center + support)) - firstIndex;
    const weights = Float32Array.from({ length }, (_, tap) => {
      const distance = Math.abs(firstIndex + tap + 0.5 - center) / kernelScale;
      return computeWeight(Math.min(radius, distance));
    });
    const weightSum = weights.reduce((sum, weight) => sum + weight);
    return { firstIndex: inputStart + firstIndex, weights: weights.map((weight) => weight / weightSum) };
  });
}

/** Filters the line `values[offset + index * stride]`, which is `paddingLevel` outside [0, length). */
function applyKernel({ firstIndex, weights }, values, offset, stride, length, paddingLevel) {
  let sum = 0;
  for (let tap = 0, index = firstIndex; tap < weights.length; tap++, index++) {
    sum += weights[tap] * (index < 0 || index >= length ? paddingLevel : values[offset + index * stride]);
  }
  return sum;
}

/**
 * Converts a model's output for `putImageData`.
 *
 * @param {Uint8Array} pixels [size, size, channels].
 * @param {{size: number, channels: number}} spec The model's `manifest.image`.
 * @returns {ImageData}
 */
export function toImageData(pixels, { size, channels }) {
  const image = new ImageData(size, size);
  for (let index = 0; index < image.data.length; index++) {
    const channel = index % 4;
    const pixelIndex = Math.floor(index / 4);
    image.data[index] = channel === 3 ? 255 : pixels[pixelIndex * channels + (channel % channels)];
  }
  return image;
}

/**
 * Draws a model's output on a new canvas.
 *
 * @param {Uint8Array} pixels [size, size, channels].
 * @param {{size: number, channels: number}} spec The model's `manifest.image`.
 * @returns {HTMLCanvasElement} Of that size.
 */
export function toCanvas(pixels, spec) {
  const canvas = Object.assign(document.createElement("canvas"), { width: spec.size, height: spec.size });
  canvas.getContext("2d").putImageData(toImageData(pixels, spec), 0, 0);
  return canvas;
}

/**
 * Copies an image file for storage. A large one is downsampled, so that thousands fit on a phone.
 *
 * @param {File} file
 * @returns {Promise<File>} A downsampled file is a PNG if `file` is one or has transparency, else a JPEG.
 */
export async function compressForStorage(file) {
  if (file.size <= MAX_STORED_BYTES) return new File([await file.bytes()], file.name, { type: file.type });
  const bitmap = await decodeImage(file, false);
  const context = createScaledContext(bitmap, MAX_STORED_SIZE / Math.max(bitmap.width, bitmap.height));
  const { canvas } = context;
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  const isLossless = /\.png$/i.test(file.name) || hasTransparency(context);
  const [type, fileName] = isLossless ? ["image/png", "kept.png"] : ["image/jpeg", "kept.jpg"];
  return new File([await canvas.convertToBlob({ type, quality: JPEG_QUALITY })], fileName, { type });
}

function hasTransparency(context) {
  const rgba = context.getImageData(0, 0, context.canvas.width, context.canvas.height).data;
  for (let index = 3; index < rgba.length; index += 4) {
    if (rgba[index] < 255) return true;
  }
  return false;
}
