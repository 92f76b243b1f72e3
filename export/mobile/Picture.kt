package tfsgen

import kotlin.math.abs
import kotlin.math.ceil
import kotlin.math.floor
import kotlin.math.max
import kotlin.math.min
import kotlin.math.roundToInt

internal const val BLACK = 0
internal const val WHITE = 255

/** The "auto" background is black if, on white, every channel of every pixel is above this. */
private const val LIGHT_LEVEL = 160

/**
 * An upright sRGB image.
 *
 * @property argb Its pixels, row by row and not premultiplied, as `Bitmap.getPixels` returns them.
 */
class Picture(val argb: IntArray, val width: Int, val height: Int) {
    init {
        require(width > 0 && height > 0 && argb.size == width * height) {
            "argb has ${argb.size} pixels; expected width x height = $width x $height, both positive."
        }
    }

    /** Returns the grey level to put behind transparent pixels: white, unless the image would be blank on it. */
    fun selectBackground(): Int {
        val isBlankOnWhite = argb.all { pixel ->
            (0..2).all { channel -> composite(getChannel(pixel, channel).toDouble(), pixel, WHITE) > LIGHT_LEVEL }
        }
        return if (isBlankOnWhite) BLACK else WHITE
    }

    /**
     * Fits the image to a square, and resizes it with antialiasing. Android's own scaling skips
     * pixels, which changes a model's results.
     *
     * @param channels 1 for greyscale, or 3 for RGB.
     * @param fit "crop" or "stretch". Any other pads with the mean of the four corner pixels.
     * @param filter "bilinear" or "bicubic".
     * @param background The grey level behind transparent pixels.
     * @return Unsigned bytes of shape (size, size, channels).
     */
    fun fitToSquare(size: Int, channels: Int, fit: String, filter: String = "bilinear", background: Int = selectBackground()): ByteArray {
        val squareSize = if (fit == "crop") min(width, height) else max(width, height)
        val (horizontalKernels, verticalKernels) = listOf(width, height).map { length ->
            val span = if (fit == "stretch") length else squareSize
            computeKernels((length - span) / 2, span, size, isCubic = filter == "bicubic")
        }
        val cornerIndices = listOf(0, width - 1, argb.size - width, argb.size - 1)
        val pixels = ByteArray(size * size * channels)
        for (channel in 0 until channels) {
            val plane = IntArray(argb.size) { index ->
                val pixel = argb[index]
                composite(if (channels == 1) computeLuma(pixel) else getChannel(pixel, channel).toDouble(), pixel, background)
            }
            val paddingLevel = cornerIndices.map { plane[it] }.average().roundToInt()
            val resizedRows = IntArray(height * size) { index ->
                horizontalKernels[index % size].filterLine(plane, index / size * width, 1, width, paddingLevel)
            }
            for (index in 0 until size * size) {
                val level = verticalKernels[index / size].filterLine(resizedRows, index % size, size, height, paddingLevel)
                pixels[index * channels + channel] = level.toByte()
            }
        }
        return pixels
    }
}

/** Channel 0 is red, 1 is green and 2 is blue. */
private fun getChannel(pixel: Int, channel: Int) = (pixel shr (16 - 8 * channel)) and 255

/** ITU-R BT.601. */
private fun computeLuma(pixel: Int) = 0.299 * getChannel(pixel, 0) + 0.587 * getChannel(pixel, 1) + 0.114 * getChannel(pixel, 2)

/** Blends `level` over `background`, by the alpha of `pixel`. */
private fun composite(level: Double, pixel: Int, background: Int): Int {
    val alpha = pixel ushr 24
    return (background + (level - background) * alpha / 255).roundToInt()
}

/** The weights of one output pixel, for the input pixels from `firstIndex` on. */
private class Kernel(val firstIndex: Int, val weights: DoubleArray) {
    /** Element `index` of the line is at `offset + index * stride`. Outside its `length` it is `paddingLevel`. */
    fun filterLine(values: IntArray, offset: Int, stride: Int, length: Int, paddingLevel: Int): Int {
        var sum = 0.0
        for (tap in weights.indices) {
            val index = firstIndex + tap
            sum += weights[tap] * if (index in 0 until length) values[offset + index * stride] else paddingLevel
        }
        return sum.roundToInt().coerceIn(BLACK, WHITE)
    }
}

private fun computeKernels(inputStart: Int, inputLength: Int, outputLength: Int, isCubic: Boolean): List<Kernel> {
    val scale = inputLength.toDouble() / outputLength
    val kernelScale = max(scale, 1.0) // Widening the kernel is the antialiasing.
    val radius = if (isCubic) 2.0 else 1.0
    return List(outputLength) { outputIndex ->
        val center = (outputIndex + 0.5) * scale
        val firstIndex = max(0, floor(center - radius * kernelScale).toInt())
        val endIndex = min(inputLength, ceil(center + radius * kernelScale).toInt())
        val weights = DoubleArray(endIndex - firstIndex) { tap ->
            val distance = min(radius, abs(firstIndex + tap + 0.5 - center) / kernelScale)
            if (isCubic) computeCubicWeight(distance) else 1 - distance
        }
        val weightSum = weights.sum()
        Kernel(inputStart + firstIndex, DoubleArray(weights.size) { weights[it] / weightSum })
    }
}

/** Keys' kernel with a = -0.5, as in Pillow. */
private fun computeCubicWeight(distance: Double) =
    if (distance < 1) (1.5 * distance - 2.5) * distance * distance + 1 else -0.5 * (distance - 1) * (distance - 2) * (distance - 2)
