"""Runs an ONNX or TFLite export from its manifest, with neither tfsgen nor TensorFlow.

pip install numpy pillow onnxruntime       (or ai-edge-litert)
python example.py dist/onnx a.png b.png                    a one-file export: labels each image
python example.py dist/onnx query.png cat.png dog.png      a classifier: one example a class
python example.py dist/onnx a.png b.png c.png              a generator: writes samples.png
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

# A transparent image with no value at or below this level is blank on white.
LIGHT_LEVEL = 160
SAMPLE_COUNT = 8


def run_signature(tflite_file: Path, signature: str, **inputs: np.ndarray) -> dict[str, np.ndarray]:
    """Runs a signature of `tflite_file` or, in an ONNX export, the graph SIGNATURE.onnx."""
    if tflite_file.exists():
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(str(tflite_file)).get_signature_runner(signature)(**inputs)
    import onnxruntime

    session = onnxruntime.InferenceSession(tflite_file.with_name(f"{signature}.onnx"))
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def read_image(path: str, background: str) -> Image.Image:
    """Returns the upright, opaque RGB image. The file must have 8 bits a channel, in sRGB."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")

    def fill_background(color: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, color), image).convert("RGB")

    on_white = fill_background("white")
    is_blank = background == "auto" and np.asarray(on_white).min() > LIGHT_LEVEL
    return fill_background("black") if is_blank else on_white


def fit_to_square(image: Image.Image, size: int, fit: str, filter: str = "bilinear") -> np.ndarray:
    """Stretches, crops or pads the image to `size` x `size` pixels."""
    if fit != "stretch":
        corners = np.asarray(image)[[0, 0, -1, -1], [0, -1, 0, -1]].reshape(4, -1)
        padding_color = tuple(round(level) for level in corners.mean(0))
        length = min(image.size) if fit == "crop" else max(image.size)
        square = Image.new(image.mode, (length, length), padding_color)
        square.paste(image, (int((length - image.width) / 2), int((length - image.height) / 2)))
        image = square
    return np.asarray(image.resize((size, size), Image.Resampling[filter.upper()]))


def extract_strokes(grey: Image.Image, directory: Path, settings: dict) -> Image.Image:
    """Redraws the strokes in black on white, unless the image is a clean drawing already."""
    file, stroke = directory / "ink.tflite", np.float32([settings["stroke"]])
    thumbnail = fit_to_square(grey, settings["glance"], "pad")
    if run_signature(file, "is_clean", plain=thumbnail, stroke=stroke)["clean"]:
        return grey
    canvas = fit_to_square(grey, settings["canvas"], "stretch")
    aspect_ratio = np.float32([grey.width / grey.height])
    result = run_signature(file, "find_ink", canvas=canvas, aspect=aspect_ratio, stroke=stroke)
    if not result["found"] or result["clutter"] > settings["most_clutter"]:
        sys.exit("An image is blank, or is not a line drawing.")
    return Image.fromarray(result["drawing"])


def preprocess_image(path: str, directory: Path, manifest: dict) -> np.ndarray:
    """Applies the manifest's `image.steps`. Returns uint8 [size, size, channels]."""
    size, channels, fit = (manifest["image"][key] for key in ("size", "channels", "fit"))
    image = read_image(path, manifest.get("background", "white"))
    if fit == "ink":
        image = extract_strokes(image.convert("L"), directory, manifest["ink"])
    image = image.convert("L" if channels == 1 else "RGB")
    pixels = fit_to_square(image, size, fit, manifest.get("filter", "bilinear"))
    return pixels.reshape(size, size, channels)


def predict_labels(directory: Path, manifest: dict, images: np.ndarray) -> list[dict]:
    """Returns the most probable of a one-file export's classes for each image."""
    predictions = []
    for image in images:
        rgb = image[None].repeat(3 // image.shape[-1], -1)
        outputs = run_signature(directory / "classifier.tflite", "classifier", images=rgb)
        (probabilities,) = outputs["probabilities"]
        label = manifest["classes"][probabilities.argmax()]
        predictions.append({"label": label, "probability": float(probabilities.max())})
    return predictions


def classify_query(directory: Path, query: np.ndarray, examples: np.ndarray) -> list[float]:
    """Returns the probability that `query` belongs to the class of each example."""
    inputs = {"support": examples[:, None], "mask": np.ones((len(examples), 1), np.float32)}
    outputs = run_signature(directory / "model.tflite", "predict", query=query[None], **inputs)
    return outputs["probabilities"][0].tolist()


def generate_samples(directory: Path, manifest: dict, images: np.ndarray) -> np.ndarray:
    """Returns uint8 [sample, size, size, channels]."""
    # Any standard normal noise works. The manifest's algorithm reproduces tfsgen's seeds.
    noise_shape = SAMPLE_COUNT, manifest["noise"]["size"]
    noise = np.random.default_rng(0).standard_normal(noise_shape, np.float32)
    inputs = {"images": images, "mask": np.ones(len(images), np.float32), "noise": noise}
    return run_signature(directory / "model.tflite", "generate", **inputs)["samples"]


def main(directory: Path, paths: list[str]) -> None:
    manifest = json.loads((directory / "manifest.json").read_bytes())
    images = np.stack([preprocess_image(path, directory, manifest) for path in paths])
    if manifest["kind"] == "generator":
        samples = generate_samples(directory, manifest, images)
        Image.fromarray(np.hstack(samples).squeeze()).save("samples.png")
    elif "classes" in manifest:
        predictions = predict_labels(directory, manifest, images)
        print(json.dumps(dict(zip(paths, predictions, strict=True))))
    else:
        probabilities = classify_query(directory, images[0], images[1:])
        print(json.dumps(dict(zip(paths[1:], probabilities, strict=True))))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
