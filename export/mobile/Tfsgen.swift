// Runs a tfsgen export's static.tflite. It has not been compiled or run.
// In the Podfile: pod 'TensorFlowLiteSwift', '~> 2.17.0'. Or use the product TensorFlowLite of the
// Swift package github.com/google-ai-edge/LiteRT (iOS 15).

import TensorFlowLite
import UIKit

/// The "auto" background is black if, on white, every channel of every pixel is above this.
private let lightLevel: UInt8 = 160
/// ITU-R BT.601.
private let lumaWeights = [0.299, 0.587, 0.114]

struct TfsgenError: Error { let message: String }

/// A TFLite export. It is not thread-safe.
final class Tfsgen {
  /// The width and height of the model's images.
  let size: Int
  /// 1 for greyscale, or 3 for RGB.
  let channels: Int
  /// The maximum number of examples in a class.
  let maxShots: Int
  private let manifest: NSDictionary
  private let interpreter: Interpreter
  private var imageByteCount: Int { size * size * channels }

  /// - Parameter directory: The directory in the app's bundle with manifest.json and static.tflite.
  init(directory: URL) throws {
    let json = try Data(contentsOf: directory.appendingPathComponent("manifest.json"))
    guard let manifest = try JSONSerialization.jsonObject(with: json) as? NSDictionary,
      let size = manifest.value(forKeyPath: "image.size") as? Int,
      let channels = manifest.value(forKeyPath: "image.channels") as? Int,
      let maxShots = manifest.value(forKeyPath: "static.max_shots") as? Int
    else { throw TfsgenError(message: "\(directory.path): expected a TFLite export, made without --support.") }
    self.manifest = manifest
    self.size = size
    self.channels = channels
    self.maxShots = maxShots
    interpreter = try Interpreter(modelPath: directory.appendingPathComponent("static.tflite").path)
  }

  /// Preprocesses an image as Python does, except that UIKit resizes it, that it is padded with
  /// the background, and that strokes are not extracted.
  ///
  /// - Returns: Unsigned bytes of shape (size, size, channels).
  func prepare(_ image: UIImage) -> Data {
    var rgbx = render(image, background: 255)
    if manifest["background"] as? String != "white" && isBlankOnWhite(image) && hasTransparency(image) {
      rgbx = render(image, background: 0)
    }
    return Data(
      stride(from: 0, to: rgbx.count, by: 4).flatMap { offset -> [UInt8] in
        let rgb = Array(rgbx[offset..<offset + 3])
        let luma = zip(rgb, lumaWeights).reduce(0.0) { $0 + Double($1.0) * $1.1 }
        return channels == 3 ? rgb : [UInt8(min(255, luma.rounded()))]
      })
  }

  /// Generates images of the class that the examples show.
  ///
  /// - Parameters:
  ///   - examples: From 1 to `maxShots` results of `prepare`.
  ///   - count: The number of images.
  ///   - seed: The same seed gives the same noise as in Python.
  /// - Returns: Unsigned bytes of shape (size, size, channels) for each image.
  func generate(examples: [Data], count: Int, seed: UInt32 = 0) throws -> [Data] {
    let batchSize = try getInteger("static.batch")
    let noiseSize = try getInteger("noise.size")
    let (images, mask) = try padExamples([examples], maxWays: 1)
    var inputs = try runSignature("encode", ["images": images])
    inputs["mask"] = mask
    var results: [Data] = []
    for start in stride(from: 0, to: count, by: batchSize) {
      let noise = (0..<batchSize * noiseSize).map { index in
        sampleNormal(seed: seed, imageIndex: UInt32(start + index / noiseSize), column: UInt32(index % noiseSize))
      }
      inputs["noise"] = encodeFloats(noise)
      let samples = try runSignature("decode", inputs)["samples"]!
      for index in 0..<min(batchSize, count - start) {
        results.append(samples.subdata(in: index * imageByteCount..<(index + 1) * imageByteCount))
      }
    }
    return results
  }

  /// Adapts to a support set.
  ///
  /// - Parameter examples: From 1 to `maxShots` results of `prepare` for each label.
  /// - Returns: A function from a result of `prepare` to each label's probability.
  func adapt(examples: [String: [Data]]) throws -> (Data) throws -> [String: Float] {
    let labels = examples.keys.sorted()
    let requiredWays = manifest["ways"] as? Int
    guard labels.count >= 2, labels.count == (requiredWays ?? labels.count) else {
      let expected = requiredWays.map { String($0) } ?? "at least 2"
      throw TfsgenError(message: "examples has \(labels.count) labels; expected \(expected).")
    }
    let maxWays = try getInteger("static.max_ways")
    let (support, mask) = try padExamples(labels.map { examples[$0]! }, maxWays: maxWays)
    let taskState = try runSignature("adapt", ["support": support, "mask": mask])
    return { query in
      let output = try self.runSignature("classify", taskState.merging(["query": query]) { $1 })["probabilities"]!
      let probabilities = output.withUnsafeBytes { Array($0.bindMemory(to: Float.self)) }
      return Dictionary(uniqueKeysWithValues: zip(labels, probabilities))
    }
  }

  /// Returns the image fitted to the model's square, as 4 bytes a pixel of which the last is unused.
  private func render(_ image: UIImage, background: UInt8) -> [UInt8] {
    let side = CGFloat(size)
    let fit = manifest.value(forKeyPath: "image.fit") as? String
    let squareSize = fit == "crop" ? min(image.size.width, image.size.height) : max(image.size.width, image.size.height)
    let width = fit == "stretch" ? side : image.size.width * side / squareSize
    let height = fit == "stretch" ? side : image.size.height * side / squareSize
    let bounds = CGRect(x: (side - width) / 2, y: (side - height) / 2, width: width, height: height)
    return drawImage(image, in: bounds, canvasSize: size, background: background)
  }

  private func getInteger(_ keyPath: String) throws -> Int {
    guard let value = manifest.value(forKeyPath: keyPath) as? Int else {
      throw TfsgenError(message: "The manifest of this kind of export has no \(keyPath).")
    }
    return value
  }

  /// Selects the signature's inputs from `tensors`. The runner rejects one of the wrong size.
  private func runSignature(_ signature: String, _ tensors: [String: Data]) throws -> [String: Data] {
    let runner = try interpreter.signatureRunner(with: signature)
    try runner.invoke(with: tensors.filter { runner.inputs.contains($0.key) })
    return Dictionary(uniqueKeysWithValues: try runner.outputs.map { ($0, try runner.output(named: $0).data) })
  }

  /// Returns zero-padded images of leading shape (maxWays, maxShots), and their float mask.
  private func padExamples(_ imagesByClass: [[Data]], maxWays: Int) throws -> (Data, Data) {
    guard imagesByClass.count <= maxWays, imagesByClass.allSatisfy({ (1...maxShots).contains($0.count) }),
      imagesByClass.joined().allSatisfy({ $0.count == imageByteCount })
    else { throw TfsgenError(message: "Expected at most \(maxWays) classes of 1 to \(maxShots) results of prepare.") }
    var images = Data(count: maxWays * maxShots * imageByteCount)
    var mask = [Float](repeating: 0, count: maxWays * maxShots)
    for (classIndex, classImages) in imagesByClass.enumerated() {
      for (shotIndex, image) in classImages.enumerated() {
        let index = classIndex * maxShots + shotIndex
        images.replaceSubrange(index * imageByteCount..<(index + 1) * imageByteCount, with: image)
        mask[index] = 1
      }
    }
    return (images, encodeFloats(mask))
  }
}

/// Draws on a square sRGB canvas. Returns 4 bytes a pixel, of which the last is unused.
private func drawImage(_ image: UIImage, in bounds: CGRect, canvasSize: Int, background: UInt8) -> [UInt8] {
  var rgbx = [UInt8](repeating: background, count: 4 * canvasSize * canvasSize)
  rgbx.withUnsafeMutableBytes { memory in
    let context = CGContext(
      data: memory.baseAddress, width: canvasSize, height: canvasSize, bitsPerComponent: 8,
      bytesPerRow: 4 * canvasSize, space: CGColorSpace(name: CGColorSpace.sRGB)!,
      bitmapInfo: CGImageAlphaInfo.noneSkipLast.rawValue)!
    context.interpolationQuality = .high
    // UIKit's origin is at the top, and Core Graphics' at the bottom.
    context.concatenate(CGAffineTransform(a: 1, b: 0, c: 0, d: -1, tx: 0, ty: CGFloat(canvasSize)))
    UIGraphicsPushContext(context)
    image.draw(in: bounds)
    UIGraphicsPopContext()
  }
  return rgbx
}

/// Returns the RGB values of the whole image, at a size that keeps thin lines dark.
private func sampleLevels(_ image: UIImage, background: UInt8) -> [UInt8] {
  let canvasSize = 512
  let bounds = CGRect(x: 0, y: 0, width: canvasSize, height: canvasSize)
  let rgbx = drawImage(image, in: bounds, canvasSize: canvasSize, background: background)
  return rgbx.indices.filter { $0 % 4 != 3 }.map { rgbx[$0] }
}

private func isBlankOnWhite(_ image: UIImage) -> Bool {
  sampleLevels(image, background: 255).allSatisfy { $0 > lightLevel }
}

private func hasTransparency(_ image: UIImage) -> Bool {
  sampleLevels(image, background: 255) != sampleLevels(image, background: 0)
}

/// Samples one standard normal value with the manifest's "fmix32-box-muller-1", as Python does.
///
/// - Parameters:
///   - seed: The seed of the whole sequence of images.
///   - imageIndex: The index of the generated image.
///   - column: The index within that image's noise vector.
func sampleNormal(seed: UInt32, imageIndex: UInt32, column: UInt32) -> Float {
  /// MurmurHash3's 32-bit finalizer.
  func mixBits(_ value: UInt32) -> UInt32 {
    var bits = (value ^ (value >> 16)) &* 0x85EB_CA6B
    bits = (bits ^ (bits >> 13)) &* 0xC2B2_AE35
    return bits ^ (bits >> 16)
  }
  let key = mixBits(mixBits(seed) &+ imageIndex)
  func sampleUniform(_ counter: UInt32) -> Double {
    (Double(mixBits(key &+ counter &* 0x9E37_79B9)) + 0.5) / 4_294_967_296
  }
  let radius = sqrt(-2 * log(sampleUniform(2 * column + 1)))
  let angle = 2 * Double.pi * sampleUniform(2 * column + 2)
  return Float(radius * cos(angle))
}

private func encodeFloats(_ values: [Float]) -> Data {
  values.withUnsafeBufferPointer { Data(buffer: $0) }
}
