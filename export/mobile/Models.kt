package tfsgen

import java.nio.ByteBuffer
import java.nio.ByteOrder

private const val DRAWING_SIZE = 112 // Of find_ink's `drawing` output.

/** Tensors by name. */
typealias Buffers = Map<String, ByteBuffer>

/** `Interpreter.runSignature`, on static.tflite or ink.tflite. */
fun interface Runner {
    /** Runs one signature, and writes its results into `outputs`. */
    fun run(signature: String, inputs: Buffers, outputs: Buffers)
}

/**
 * A TFLite export. It is not thread-safe.
 *
 * @param kind "generator" or "classifier".
 * @param manifest The export's manifest.json, as maps and lists.
 * @param runner Runs static.tflite.
 * @param inkRunner Runs ink.tflite, if the export has one.
 */
open class Model(kind: String, private val manifest: Map<*, *>, private val runner: Runner, private val inkRunner: Runner?) {
    init {
        require(getValue("kind") == kind && getValue("static") != null && getValue("classes") == null) {
            "Expected the TFLite export of a $kind, made without --support."
        }
        require(getValue("ink") == null || inkRunner != null) { "inkRunner is null, but this model needs its ink.tflite." }
    }

    /** The width and height of the model's images. */
    val size = getNumber("image", "size").toInt()

    /** 1 for greyscale, or 3 for RGB. */
    val channels = getNumber("image", "channels").toInt()

    /** The maximum number of examples in a class. */
    val maxShots = getNumber("static", "max_shots").toInt()

    protected val imageByteCount = size * size * channels

    /**
     * Preprocesses an image. A drawing model extracts and redraws the strokes of a drawing that is not clean.
     *
     * @return Unsigned bytes of shape (size, size, channels).
     * @throws IllegalArgumentException If a drawing model gets a photo or a blank image.
     */
    fun prepare(picture: Picture): ByteArray {
        val fit = getValue("image", "fit") as String
        val filter = getValue("filter") as? String ?: "bilinear"
        if (getValue("ink") != null) return extractStrokes(picture, inkRunner!!).fitToSquare(size, channels, fit, filter, WHITE)
        val background = if (getValue("background") == "white") WHITE else picture.selectBackground()
        return picture.fitToSquare(size, channels, fit, filter, background)
    }

    /** Returns the manifest's value under a path of keys, or null. */
    protected fun getValue(vararg path: String) = path.fold<String, Any?>(manifest) { parent, key -> (parent as? Map<*, *>)?.get(key) }

    protected fun getNumber(vararg path: String) = getValue(*path) as Number

    /** Selects the signature's inputs from `buffers`, checks their sizes, and returns its outputs. */
    protected fun runSignature(signature: String, buffers: Buffers): Buffers {
        val inputs = computeByteCounts(signature, "inputs").mapValues { (name, byteCount) ->
            buffers.getValue(name).apply {
                require(capacity() == byteCount) { "$name has ${capacity()} bytes; expected $byteCount." }
                rewind()
            }
        }
        val outputs = computeByteCounts(signature, "outputs").mapValues { (_, byteCount) -> allocateBuffer(byteCount) }
        runner.run(signature, inputs, outputs)
        return outputs
    }

    /** Returns zero-padded images of leading shape (maxWays, maxShots), and their float mask. */
    protected fun padExamples(imagesByClass: List<List<ByteArray>>, maxWays: Int): Pair<ByteBuffer, ByteBuffer> {
        require(imagesByClass.size <= maxWays && imagesByClass.all { it.size in 1..maxShots }) {
            "Got classes of ${imagesByClass.map { it.size }} images; expected at most $maxWays classes of 1 to $maxShots."
        }
        val images = ByteArray(maxWays * maxShots * imageByteCount)
        val mask = FloatArray(maxWays * maxShots)
        for ((classIndex, classImages) in imagesByClass.withIndex()) {
            for ((shotIndex, image) in classImages.withIndex()) {
                require(image.size == imageByteCount) { "An image has ${image.size} bytes; expected $imageByteCount, as from prepare." }
                val index = classIndex * maxShots + shotIndex
                image.copyInto(images, index * imageByteCount)
                mask[index] = 1f
            }
        }
        return images.toBuffer() to mask.toBuffer()
    }

    /** `direction` is "inputs" or "outputs". A tensor that is not uint8 has 4 bytes an element. */
    private fun computeByteCounts(signature: String, direction: String): Map<String, Int> {
        val tensorSpecs = getValue("static", "signatures", signature, direction) as Map<*, *>
        return tensorSpecs.entries.associate { (name, tensorSpec) ->
            val elementSize = if ((tensorSpec as Map<*, *>)["dtype"] == "uint8") 1 else Float.SIZE_BYTES
            val shape = (tensorSpec["shape"] as List<*>).map { (it as Number).toInt() }
            name as String to shape.fold(elementSize, Int::times)
        }
    }

    private fun extractStrokes(picture: Picture, inkRunner: Runner): Picture {
        val strokeWidth = floatArrayOf(getNumber("ink", "stroke").toFloat()).toBuffer()
        val thumbnail = picture.fitToSquare(getNumber("ink", "glance").toInt(), 1, "pad", background = WHITE)
        val isClean = allocateBuffer(Float.SIZE_BYTES)
        inkRunner.run("is_clean", mapOf("plain" to thumbnail.toBuffer(), "stroke" to strokeWidth), mapOf("clean" to isClean))
        if (isClean.getFloat(0) > 0) return picture

        val canvasSize = getNumber("ink", "canvas").toInt()
        val lightLevel = getNumber("ink", "light").toInt()
        val onWhite = picture.fitToSquare(canvasSize, 1, "stretch", background = WHITE)
        val isBlankOnWhite = onWhite.all { it.toUByte().toInt() > lightLevel }
        val canvas = if (isBlankOnWhite) picture.fitToSquare(canvasSize, 1, "stretch", background = BLACK) else onWhite
        val aspectRatio = floatArrayOf(picture.width.toFloat() / picture.height).toBuffer()
        val drawing = allocateBuffer(DRAWING_SIZE * DRAWING_SIZE)
        val (hasStrokes, photoScore) = List(2) { allocateBuffer(Float.SIZE_BYTES) }
        inkRunner.run(
            "find_ink",
            mapOf("canvas" to canvas.toBuffer(), "aspect" to aspectRatio, "stroke" to strokeWidth),
            mapOf("drawing" to drawing, "found" to hasStrokes, "clutter" to photoScore),
        )
        require(hasStrokes.getFloat(0) > 0 && photoScore.getFloat(0) <= getNumber("ink", "most_clutter").toFloat()) {
            "The image is blank or a photo; expected a line drawing."
        }
        return readPicture(drawing, 0, DRAWING_SIZE, 1)
    }
}

/** Generates images of a class from a few examples. [Model] documents the parameters. */
class Generator(manifest: Map<*, *>, runner: Runner, inkRunner: Runner? = null) : Model("generator", manifest, runner, inkRunner) {
    /**
     * Generates images of the class that the examples show.
     *
     * @param examples From 1 to [maxShots] results of [prepare].
     * @param seed The same seed gives the same images as in Python.
     * @return `count` images.
     */
    fun generate(examples: List<ByteArray>, count: Int, seed: UInt = 0u): List<Picture> {
        val (images, mask) = padExamples(listOf(examples), maxWays = 1)
        val encodings = runSignature("encode", mapOf("images" to images))
        val batchSize = getNumber("static", "batch").toInt()
        val noiseSize = getNumber("noise", "size").toInt()
        return (0 until count step batchSize).flatMap { start ->
            val noise = sampleNormal(seed, batchSize, noiseSize, start).toBuffer()
            val samples = runSignature("decode", encodings + mapOf("mask" to mask, "noise" to noise)).getValue("samples")
            List(minOf(batchSize, count - start)) { index -> readPicture(samples, index * imageByteCount, size, channels) }
        }
    }
}

/** Classifies images from a few examples of each class. [Model] documents the parameters. */
class Classifier(manifest: Map<*, *>, runner: Runner, inkRunner: Runner? = null) : Model("classifier", manifest, runner, inkRunner) {
    /**
     * Adapts to a support set.
     *
     * @param examples From 1 to [maxShots] results of [prepare] for each label.
     * @return A function from a result of [prepare] to each label's probability.
     */
    fun adapt(examples: Map<String, List<ByteArray>>): (ByteArray) -> Map<String, Float> {
        val labels = examples.keys.sorted()
        val requiredWays = (getValue("ways") as? Number)?.toInt()
        require(if (requiredWays == null) labels.size >= 2 else labels.size == requiredWays) {
            "examples has ${labels.size} labels; expected ${requiredWays ?: "at least 2"}."
        }
        val (support, mask) = padExamples(labels.map(examples::getValue), getNumber("static", "max_ways").toInt())
        val taskState = runSignature("adapt", mapOf("support" to support, "mask" to mask))
        return { query ->
            val probabilities = runSignature("classify", taskState + ("query" to query.toBuffer())).getValue("probabilities")
            labels.withIndex().associate { (index, label) -> label to probabilities.getFloat(index * Float.SIZE_BYTES) }
        }
    }
}

/** Reads the unsigned bytes of shape (size, size, channels) at `offset`, as an opaque image. */
private fun readPicture(buffer: ByteBuffer, offset: Int, size: Int, channels: Int): Picture {
    val argb = IntArray(size * size) { index ->
        fun readLevel(channel: Int) = buffer.get(offset + index * channels + channel % channels).toUByte().toInt()
        (255 shl 24) or (readLevel(0) shl 16) or (readLevel(1) shl 8) or readLevel(2)
    }
    return Picture(argb, size, size)
}

private fun allocateBuffer(byteCount: Int): ByteBuffer = ByteBuffer.allocateDirect(byteCount).order(ByteOrder.nativeOrder())

internal fun ByteArray.toBuffer() = allocateBuffer(size).also { it.put(this).rewind() }

private fun FloatArray.toBuffer() = allocateBuffer(size * Float.SIZE_BYTES).also { it.asFloatBuffer().put(this) }
