// The manifest's "fmix32-box-muller-1": the same seed gives the same noise as in Python.

const GOLDEN_RATIO_INCREMENT = 0x9e3779b9;

/** MurmurHash3's 32-bit finalizer. */
function mixBits(value) {
  value = Math.imul(value ^ (value >>> 16), 0x85ebca6b);
  value = Math.imul(value ^ (value >>> 13), 0xc2b2ae35);
  return (value ^ (value >>> 16)) >>> 0;
}

/**
 * Samples standard normal noise for the images from `start` to `start + count`.
 *
 * @param {number} seed An unsigned 32-bit integer.
 * @param {number} count The number of images.
 * @param {number} size The manifest's `noise.size`.
 * @param {number} [start] The index of the first image.
 * @returns {Float32Array} [count, size].
 */
export function sampleNormal(seed, count, size, start = 0) {
  const values = new Float32Array(count * size);
  for (let row = 0; row < count; row++) {
    const key = mixBits(mixBits(seed) + start + row);
    const sampleUniform = (counter) => (mixBits(key + Math.imul(counter, GOLDEN_RATIO_INCREMENT)) + 0.5) / 2 ** 32;
    for (let column = 0; column < size; column++) {
      const radius = Math.sqrt(-2 * Math.log(sampleUniform(2 * column + 1)));
      const angle = 2 * Math.PI * sampleUniform(2 * column + 2);
      values[row * size + column] = radius * Math.cos(angle);
    }
  }
  return values;
}
