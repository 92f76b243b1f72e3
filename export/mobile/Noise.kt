package tfsgen

import kotlin.math.PI
import kotlin.math.cos
import kotlin.math.ln
import kotlin.math.sqrt

private const val GOLDEN_RATIO_INCREMENT = 0x9E3779B9u
private const val UINT_RANGE = 4294967296.0

/**
 * Samples standard normal noise with the manifest's "fmix32-box-muller-1", as Python does.
 *
 * @param count The number of images.
 * @param size The manifest's `noise.size`.
 * @param start The index of the first image.
 * @return Values of shape (count, size).
 */
fun sampleNormal(seed: UInt, count: Int, size: Int, start: Int = 0) = FloatArray(count * size) { index ->
    val (row, column) = index / size to index % size
    val key = mixBits(mixBits(seed) + (start + row).toUInt())
    fun sampleUniform(counter: Int) = (mixBits(key + counter.toUInt() * GOLDEN_RATIO_INCREMENT).toDouble() + 0.5) / UINT_RANGE
    val radius = sqrt(-2 * ln(sampleUniform(2 * column + 1)))
    val angle = 2 * PI * sampleUniform(2 * column + 2)
    (radius * cos(angle)).toFloat()
}

/** MurmurHash3's 32-bit finalizer. */
private fun mixBits(value: UInt): UInt {
    var bits = (value xor (value shr 16)) * 0x85EBCA6Bu
    bits = (bits xor (bits shr 13)) * 0xC2B2AE35u
    return bits xor (bits shr 16)
}
