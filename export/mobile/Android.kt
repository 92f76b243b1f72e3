// The only file that needs Android (API 28). It has not been compiled or run.
// In build.gradle.kts: implementation("com.google.ai.edge.litert:litert:1.4.2")

package tfsgen

import android.content.Context
import android.graphics.Bitmap
import android.graphics.ColorSpace
import android.graphics.ImageDecoder
import android.net.Uri
import org.json.JSONArray
import org.json.JSONObject
import org.tensorflow.lite.Interpreter

private const val MAX_DECODED_SIZE = 2048

/**
 * A TFLite export in the app's assets.
 *
 * @param directory The asset directory with manifest.json, static.tflite and any ink.tflite.
 * @param options For static.tflite, such as a GPU delegate.
 */
class Export(private val context: Context, private val directory: String, options: Interpreter.Options = Interpreter.Options()) : AutoCloseable {
    private val interpreters = mutableListOf<Interpreter>()
    private val manifest = convertJson(JSONObject(readAsset("manifest.json").decodeToString())) as Map<*, *>
    private val runner = createRunner("static.tflite", options)
    private val inkRunner = manifest["ink"]?.let { createRunner("ink.tflite", Interpreter.Options()) }

    /** Returns the model. Throws `IllegalArgumentException` if it is not a generator. */
    fun generator() = Generator(manifest, runner, inkRunner)

    /** Returns the model. Throws `IllegalArgumentException` if it is not a classifier. */
    fun classifier() = Classifier(manifest, runner, inkRunner)

    /** Frees the interpreters. The model cannot be used afterwards. */
    override fun close() = interpreters.forEach(Interpreter::close)

    private fun readAsset(fileName: String) = context.assets.open("$directory/$fileName").use { it.readBytes() }

    private fun createRunner(fileName: String, options: Interpreter.Options): Runner {
        val interpreter = Interpreter(readAsset(fileName).toBuffer(), options).also(interpreters::add)
        return Runner { signature, inputs, outputs ->
            inputs.values.forEach { it.rewind() }
            interpreter.runSignature(inputs, outputs, signature)
        }
    }
}

/** Converts org.json's types to maps, lists and null. */
private fun convertJson(value: Any?): Any? = when (value) {
    is JSONObject -> value.keys().asSequence().associateWith { convertJson(value.get(it)) }
    is JSONArray -> List(value.length()) { convertJson(value.get(it)) }
    JSONObject.NULL -> null
    else -> value
}

/** Decodes an image file to sRGB, applies its EXIF orientation, and subsamples it if it is large. */
fun Context.picture(uri: Uri): Picture =
    ImageDecoder.decodeBitmap(ImageDecoder.createSource(contentResolver, uri)) { decoder, info, _ ->
        decoder.allocator = ImageDecoder.ALLOCATOR_SOFTWARE
        decoder.setTargetColorSpace(ColorSpace.get(ColorSpace.Named.SRGB))
        decoder.setTargetSampleSize(1 + maxOf(info.size.width, info.size.height) / MAX_DECODED_SIZE)
    }.toPicture()

/** Copies the bitmap's pixels, for [Model.prepare]. */
fun Bitmap.toPicture(): Picture {
    val softwareBitmap = if (config == Bitmap.Config.HARDWARE) copy(Bitmap.Config.ARGB_8888, false) else this
    val argb = IntArray(width * height)
    softwareBitmap.getPixels(argb, 0, width, 0, 0, width, height)
    return Picture(argb, width, height)
}

/** Copies the pixels to an immutable bitmap. */
fun Picture.toBitmap(): Bitmap = Bitmap.createBitmap(argb, width, height, Bitmap.Config.ARGB_8888)
