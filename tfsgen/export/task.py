"""The one-file export, which contains a task's classes: RGB images in, probabilities out."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfsgen.export import serving, tflite
from tfsgen.export.encoded import build_preprocessing
from tfsgen.export.exporter import copy_ink_graphs, resolve_directories
from tfsgen.export.flatbuffer import set_default_input_shape
from tfsgen.export.int8 import mark_int8_layers
from tfsgen.export.onnx_graphs import convert_with_weights
from tfsgen.export.parity import (
    check_parity,
    make_parity_error,
    make_synthetic_drawings,
    make_synthetic_images,
)
from tfsgen.export.savedmodel import write_savedmodel
from tfsgen.export.task_input import get_input_spec, preprocess_in_graph
from tfsgen.export.tflite import convert_to_tflite
from tfsgen.export.tflite_metadata import add_classifier_metadata
from tfsgen.export.weight_quantization import quantize_weights
from tfsgen.inference.classifier import Task
from tfsgen.inference.engines import (
    TASK_SIGNATURE,
    TASK_TFLITE_FILE,
    Engine,
    OnnxEngine,
    TensorFlowEngine,
    TfliteEngine,
    convert_to_rgb,
)
from tfsgen.layers.ops import to_unit_range
from tfsgen.layers.signature import Signature, Tensors
from tfsgen.models.config import IMAGE_FIELDS
from tfsgen.models.model import STRING_VECTOR, ParityCase
from tfsgen.preprocessing.framing import resize_images
from tfsgen.serialization.manifest import EXPORT_DIRECTORY, Manifest, write_manifest
from tfsgen.utils.arrays import Arrays
from tfsgen.utils.errors import ParityError, make_unknown_name_error

QUANTIZATIONS = ("none", "weights", *tflite.QUANTIZATIONS)
_MAX_FLOAT_WEIGHT_BYTES = 6_000_000  # By default, a TFLite file with more stores them in int8.
# The limit on the mean total variation distance between the export's probabilities and Keras'.
_MAX_PROBABILITY_CHANGE = 0.1
_QUANTIZATION_CHECK_IMAGES, _PREPROCESSING_CHECK_IMAGES = 32, 2
_CHECK_SHIFT_DIVISOR = 10  # The check shifts each image by its size over this.


def export_task(
    task: Task, output_directory: Path, formats: Sequence[str], quantize: str | None
) -> dict[str, Path]:
    """Writes a classifier for the task's classes in each format, and verifies it against Keras.

    Args:
        task: A task of a model that has its weights, so not of an export.
        output_directory: Each format gets a subdirectory of it.
        formats: Names from `EXPORT_FORMATS`.
        quantize: For TFLite, one of `QUANTIZATIONS`. None selects "weights" for a large model.

    Returns:
        The directory of each format.
    """
    stored = task.classifier.stored
    if quantize not in (None, *QUANTIZATIONS):
        raise make_unknown_name_error("quantize", quantize, QUANTIZATIONS)
    directories = resolve_directories(stored, output_directory, formats, quantize)
    exporter = _TaskExporter(task)
    writers: dict[str, Callable[[Path], dict[str, Any]]] = {
        "savedmodel": exporter.write_savedmodel,
        "onnx": exporter.write_onnx,
        "tflite": partial(exporter.write_tflite, quantize=quantize),
        "serving": exporter.write_serving,
    }
    # Queries must be preprocessed as the task's examples were, which may differ from the model.
    config = stored.config.replace(
        **{field: getattr(task.image, name) for field, name in IMAGE_FIELDS.items()}
    )
    for format_name, final_directory in directories.items():
        with EXPORT_DIRECTORY.write(final_directory) as directory:
            entries = writers[format_name](directory) | {"preprocessed_size": task.image.size}
            copy_ink_graphs(task.image, format_name, directory)
            manifest = Manifest(
                format_name, stored.name, config, stored.seen, stored.weights_id, task.classes
            )
            write_manifest(directory, manifest, entries, exporter.input_spec)
    return directories


class _TaskExporter:
    """Each `write_*` method fills an empty directory, and returns its entries of the manifest."""

    def __init__(self, task: Task) -> None:
        self.task, self.model = task, task.classifier.stored.get_keras_model()
        self.labels = [str(label) for label in task.classes]
        self.input_spec = get_input_spec(task.image)
        # uint8 [image, size, size, channels]. A task that was loaded from a file has none.
        self.example_images = np.array(task.examples.calibration_images if task.examples else ())

    def write_savedmodel(self, directory: Path) -> dict[str, Any]:
        write_savedmodel({TASK_SIGNATURE: self.signature}, directory)
        parity = self._check_float_export(TensorFlowEngine.open(directory), "savedmodel")
        return {"signatures": {TASK_SIGNATURE: self.signature.describe()}, "parity": parity}

    def write_onnx(self, directory: Path) -> dict[str, Any]:
        graph = convert_with_weights(self.signature, self.model.get_named_weights(), TASK_SIGNATURE)
        graph.metadata_props.add(key="labels", value=json.dumps(self.labels))
        graph.metadata_props.add(key="weights_id", value=self.task.classifier.stored.weights_id)
        (directory / f"{TASK_SIGNATURE}.onnx").write_bytes(graph.SerializeToString())
        parity = self._check_float_export(OnnxEngine(directory, {}, None), "onnx")
        return {"signatures": {TASK_SIGNATURE: self.signature.describe()}, "parity": parity}

    def write_serving(self, directory: Path) -> dict[str, Any]:
        spec = self.task.image
        preprocess = build_preprocessing(spec)
        batched = serving.batch_requests(
            Signature(
                lambda inputs: self._classify(inputs["pixels"]),
                lambda: {"pixels": ([None, *spec.shape], tf.float32)},
                batch_input="pixels",
            )
        )

        def classify_pixels(pixels: tf.Tensor) -> Tensors:
            return batched.call_inline(pixels=tf.cast(pixels, tf.float32))

        def classify_files(inputs: Tensors) -> Tensors:
            outputs = classify_pixels(preprocess(inputs["query_bytes"]))
            labels = tf.constant(self.labels)
            predicted_labels = tf.gather(labels, tf.argmax(outputs["probabilities"], 1))
            return outputs | {"label": predicted_labels, "classes": labels}

        signatures = {
            serving.DEFAULT_SIGNATURE: Signature(
                classify_files, lambda: {"query_bytes": STRING_VECTOR}
            ),
            TASK_SIGNATURE: self._make_signature(classify_pixels, use_control_flow=True),
        }
        files = serving.make_synthetic_files(spec)
        pixel_case = self._make_case(preprocess(tf.constant(files)).numpy())
        file_case = ParityCase(
            serving.DEFAULT_SIGNATURE, {"query_bytes": files}, pixel_case.outputs
        )
        return serving.write_version(signatures, [pixel_case, file_case], directory)

    def write_tflite(self, directory: Path, quantize: str | None) -> dict[str, Any]:
        if quantize == "int8" and not len(self.example_images):  # There is no calibration data.
            quantize = "weights"
        signature = self._make_signature(self._classify, use_control_flow=False)
        if quantize is None:
            is_large = self._count_weight_bytes(signature) > _MAX_FLOAT_WEIGHT_BYTES
            quantize = "weights" if is_large else "none"
        signatures = {TASK_SIGNATURE: signature}
        if quantize == "int8":
            signatures = mark_int8_layers(signatures, self.model)
        converter_mode = quantize if quantize in tflite.QUANTIZATIONS else None
        content = convert_to_tflite(
            signatures, directory, converter_mode, self._iter_calibration_calls
        )
        if quantize == "weights":
            content = quantize_weights(content)
        content = set_default_input_shape(content, [1, *self.input_spec.shape])
        file = directory / TASK_TFLITE_FILE
        file.write_bytes(add_classifier_metadata(content, self.labels))

        engine = TfliteEngine(file, 1, tflite.get_batch_inputs(signatures))
        entries: dict[str, Any] = {"signatures": {TASK_SIGNATURE: signature.describe()}}
        if quantize == "none":
            entries["parity"] = self._check_float_export(engine, "tflite")
        else:
            entries["probability_moved"] = self._check_quantized_export(engine)
        image = self._make_check_images(1)
        milliseconds = tflite.measure_milliseconds(lambda: engine(TASK_SIGNATURE, images=image))
        return entries | {"quantize": quantize, "milliseconds_per_image": round(milliseconds, 2)}

    @cached_property
    def signature(self) -> Signature:
        """The function of the SavedModel and ONNX files, and the reference for every format."""
        return self._make_signature(self._classify, use_control_flow=True)

    def _make_signature(
        self, classify: Callable[[tf.Tensor], Tensors], use_control_flow: bool
    ) -> Signature:
        spec = self.task.image
        batch_size = 1 if spec.fit == "ink" and not use_control_flow else None
        return Signature(
            lambda inputs: classify(preprocess_in_graph(inputs["images"], spec, use_control_flow)),
            lambda: {"images": ([batch_size, None, None, 3], tf.uint8)},
            batch_input="images",
        )

    def _classify(self, pixels: tf.Tensor) -> Tensors:
        """float32 [image, size, size, channels] from 0 to 255 -> `probabilities` [image, class].

        Every reshape is to a constant shape, which mobile delegates require.
        """
        model = self.model
        features = tf.reshape(model.embedding(to_unit_range(pixels)), [1, -1, model.feature_size])
        state = {name: tf.constant(array[None]) for name, array in self.task.state.items()}
        probabilities = model.compute_probabilities(state, features)
        return {"probabilities": tf.reshape(probabilities, [-1, len(self.labels)])}

    def _count_weight_bytes(self, signature: Signature) -> int:
        """Counts the variables that `signature` reads, and the task's state."""
        arrays = [variable.numpy() for variable in signature.traced.variables]
        return sum(array.nbytes for array in (*arrays, *self.task.state.values()))

    def _iter_calibration_calls(self) -> Iterator[tuple[str, Arrays]]:
        for image in self.example_images:
            yield TASK_SIGNATURE, {"images": convert_to_rgb(image[None])}

    def _make_case(self, pixels: np.ndarray) -> ParityCase:
        """The expected probabilities come from the task itself, not from the exported graph."""
        expected = self.task.predict_features(self.task.classifier.embed_pixels(pixels))
        return ParityCase(
            TASK_SIGNATURE, {"images": convert_to_rgb(pixels)}, {"probabilities": expected}
        )

    def _check_float_export(self, export: Engine, format_name: str) -> dict[str, float]:
        """Returns the manifest's `parity`, which is measured on preprocessed images."""
        images = make_synthetic_images(self.task.image)
        cases = (self._make_case(images[:count]) for count in (3, 1))
        parity = check_parity(export, cases, format_name)
        # Stroke extraction has thresholds, at which runtimes can round a pixel differently.
        change = self._measure_probability_change(export, _PREPROCESSING_CHECK_IMAGES)
        if not change <= _MAX_PROBABILITY_CHANGE:
            cause = f"its preprocessing changes {change:.0%} of the probability"
            raise make_parity_error(format_name, cause)
        return parity

    def _check_quantized_export(self, export: Engine) -> float:
        """Returns the manifest's `probability_moved`."""
        change = self._measure_probability_change(export, _QUANTIZATION_CHECK_IMAGES)
        if not change <= _MAX_PROBABILITY_CHANGE:
            raise ParityError(
                f"Quantizing failed: it changes {change:.0%} of a prediction's probability, and "
                f"the limit is {_MAX_PROBABILITY_CHANGE:.0%}. It was not written. "
                "Use --quantize=float16 or none."
            )
        return change

    def _measure_probability_change(self, export: Engine, max_images: int) -> float:
        """Returns the mean total variation distance from Keras, with the preprocessing included."""
        distances = []
        for image in self._make_check_images(max_images):
            expected = self.signature(images=image[None])["probabilities"].numpy()
            actual = export(TASK_SIGNATURE, images=image[None])["probabilities"]
            distances.append(np.abs(actual - expected).sum() / 2)
        return float(np.mean(distances))

    def _make_check_images(self, max_images: int) -> np.ndarray:
        """Returns uint8 [image, input size, input size, 3].

        Examples are mirrored and shifted, because the task is nearly certain of the originals.
        Drawings are also inverted, so that their strokes must be extracted.
        """
        spec, images = self.task.image, self.example_images
        if not len(images):
            images = make_synthetic_drawings() if spec.fit == "ink" else make_synthetic_images(spec)
        images = np.roll(images[:max_images, :, ::-1], spec.size // _CHECK_SHIFT_DIVISOR, axis=1)
        return resize_images(255 - images if spec.fit == "ink" else images, self.input_spec)
