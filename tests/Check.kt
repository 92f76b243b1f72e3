// Run by test_mobile.py, which fills in the cases and reads the files that this writes.

import java.io.File
import java.nio.ByteBuffer
import tfsgen.Classifier
import tfsgen.Generator
import tfsgen.Picture
import tfsgen.Runner

/** Writes each input to the file SIGNATURE-NAME, and leaves the outputs at zero. */
val mockRunner = Runner { signature, inputs, _ ->
    for ((name, buffer) in inputs) File("$signature-$name").writeBytes(ByteArray(buffer.capacity()) { buffer.get(it) })
}

fun readArgbFile(fileIndex: Int, width: Int, height: Int): Picture {
    val argb = IntArray(width * height)
    ByteBuffer.wrap(File("$fileIndex.argb").readBytes()).asIntBuffer().get(argb)
    return Picture(argb, width, height)
}

/** Creates a model without stroke extraction, whose `prepare` follows the given manifest entries. */
fun createPhotoModel(entries: Map<String, Any?>) =
    Classifier(entries + mapOf("kind" to "classifier", "static" to mapOf("max_shots" to 1)), mockRunner)

fun assertIllegalArgument(action: () -> Unit) = check(runCatching(action).exceptionOrNull() is IllegalArgumentException)

fun main() {
    // CASES
    val (first, second, third) = List(3) { index -> ByteArray(28 * 28) { (index + 1).toByte() } }
    val generator = Generator(ganManifest, mockRunner, mockRunner)
    check(generator.generate(listOf(first, second), 11, UInt.MAX_VALUE - 4u).size == 11)
    assertIllegalArgument { generator.generate(List(11) { first }, 1) }
    assertIllegalArgument { generator.generate(listOf(ByteArray(5)), 1) }
    assertIllegalArgument { generator.prepare(Picture(IntArray(4), 2, 2)) }
    assertIllegalArgument { Classifier(ganManifest, mockRunner, mockRunner) }
    val classifier = Classifier(damManifest, mockRunner, mockRunner)
    val classify = classifier.adapt(mapOf("z" to listOf(third), "a" to listOf(first, second)))
    check(classify(first).keys.toList() == listOf("a", "z"))
    assertIllegalArgument { classify(ByteArray(5)) }
}
