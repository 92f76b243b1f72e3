"""A numbered model directory for TensorFlow Serving, with request batching and warm-up requests."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfsgen.export.encoded import build_preprocessing
from tfsgen.export.parity import (
    check_parity,
    iter_synthetic_cases,
    make_synthetic_drawings,
    make_synthetic_images,
)
from tfsgen.export.savedmodel import write_savedmodel
from tfsgen.inference.engines import TensorFlowEngine
from tfsgen.layers.signature import Signature, Tensors
from tfsgen.models.model import MAX_IMAGES, ParityCase
from tfsgen.models.spec import SignatureSizes
from tfsgen.preprocessing.grids import encode_png
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.utils.arrays import Arrays

WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"
DEFAULT_SIGNATURE = "serving_default"
_BINARY_SUFFIX = "_bytes"  # The REST API encodes the outputs whose names end so in base64.
_BATCH_THREAD_COUNT = 4
_MAX_ENQUEUED_BATCHES = 1024


def get_next_version_directory(base_directory: Path) -> Path:
    """Returns the directory of the next version in `base_directory`, which may not exist yet.

    The server loads the highest version. Earlier ones remain for a rollback.
    """
    versions = [int(path.name) for path in base_directory.glob("*") if path.name.isdecimal()]
    return base_directory / str(max(versions, default=0) + 1)


def write_serving(model: Any, engine: TensorFlowEngine, directory: Path) -> dict[str, Any]:
    """Writes and verifies a SavedModel that also has signatures on encoded image files.

    Args:
        model: The Keras model.
        engine: Its engine, with signatures of dynamic shapes.
        directory: An empty directory.

    Returns:
        The manifest's `parity` and `signatures`.
    """
    spec = model.config.image
    preprocess = build_preprocessing(spec)
    encoded_signatures = model.create_encoded_signatures(preprocess)
    signatures = {DEFAULT_SIGNATURE: next(iter(encoded_signatures.values())), **encoded_signatures}
    for name, signature in engine.signatures.items():
        signatures[name] = batch_requests(signature) if _can_batch(signature) else signature
    files = make_synthetic_files(spec)
    file_cases = list(
        model.generate_encoded_parity_cases(engine, preprocess(tf.constant(files)).numpy(), files)
    )
    default_case = file_cases[0]._replace(signature=DEFAULT_SIGNATURE)
    cases = [*iter_synthetic_cases(model, engine, SignatureSizes()), default_case, *file_cases]
    return write_version(signatures, cases, directory)


def write_version(
    signatures: dict[str, Signature], cases: Sequence[ParityCase], directory: Path
) -> dict[str, Any]:
    """Writes a SavedModel, verifies it, and adds one warm-up request for each signature.

    Args:
        signatures: The functions to serve, by name.
        cases: Calls of every signature. An output of PNG files is expected as uint8 pixels.
        directory: An empty directory.

    Returns:
        The manifest's `parity` and `signatures`.
    """
    write_savedmodel(signatures, directory)
    parity = check_parity(_PngDecodingEngine.open(directory), cases, "serving")
    _write_warm_up_requests(directory, cases)
    descriptions = {name: signature.describe() for name, signature in signatures.items()}
    return {"parity": parity, "signatures": descriptions}


def _can_batch(signature: Signature) -> bool:
    """Whether the batch input is the only input, and has rows of one shape in every request."""
    first, *others = signature.specs
    return not others and first.name == signature.batch_input and first.shape[1:].is_fully_defined()


def batch_requests(signature: Signature) -> Signature:
    """Makes concurrent calls run as one batch.

    The server's own `--enable_batching` applies to every signature. It rejects those whose tensors
    differ in their first axis, and would merge the support sets of different callers. Batching in
    the graph applies to this signature alone.

    Args:
        signature: A function whose only input is its batch input, with rows of a static shape.

    Returns:
        A signature with the same inputs and results. It takes up to `MAX_IMAGES` rows a call.
    """
    (spec,) = signature.specs
    # With no timeout a request never waits for others: batches form while all threads are busy.
    batch = tf.nondifferentiable_batch_function(
        num_batch_threads=_BATCH_THREAD_COUNT,
        max_batch_size=MAX_IMAGES,
        batch_timeout_micros=0,
        max_enqueued_batches=_MAX_ENQUEUED_BATCHES,
        autograph=False,
    )
    # A process has one queue for each op name, and two models must not use the same queue.
    queue_name = f"queue_{uuid.uuid4().hex}"

    def call_batched(inputs: Tensors) -> Tensors:
        # A malformed request must fail here, not in a batch with other requests.
        rows = tf.ensure_shape(inputs[spec.name], spec.shape)
        with tf.name_scope(queue_name):
            outputs = batch(lambda merged: signature.call_inline(**{spec.name: merged}))(rows)
        return {
            name: tf.ensure_shape(outputs[name], shape)
            for name, (shape, _) in signature.get_output_shapes().items()
        }

    return Signature(call_batched, signature.get_input_shapes, signature.batch_input)


def make_synthetic_files(spec: ImageSpec) -> np.ndarray:
    """Returns an object array of PNG files, as bytes, that a model with `spec` accepts."""
    images = make_synthetic_drawings() if spec.fit == "ink" else make_synthetic_images(spec)
    return np.array([encode_png(image) for image in images], object)


class _PngDecodingEngine(TensorFlowEngine):
    """Decodes the PNG files among the outputs, so that they can be compared as pixels."""

    def __call__(self, signature: str, /, **inputs: np.ndarray) -> Arrays:
        outputs = super().__call__(signature, **inputs)
        for name, files in outputs.items():
            if name.endswith(_BINARY_SUFFIX):
                outputs[name] = np.stack([tf.io.decode_png(file) for file in files])
        return outputs


def _write_warm_up_requests(directory: Path, cases: Sequence[ParityCase]) -> None:
    """The server replays these while it loads, so that no request pays for graph optimization."""
    from tensorflow_serving.apis import prediction_log_pb2

    path = directory / WARM_UP_FILE
    path.parent.mkdir()
    inputs_by_signature = {case.signature: case.inputs for case in cases}
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature, inputs in inputs_by_signature.items():
            record = prediction_log_pb2.PredictionLog()
            request = record.predict_log.request
            request.model_spec.signature_name = signature
            for name, value in inputs.items():
                request.inputs[name].CopyFrom(tf.make_tensor_proto(value))
            writer.write(record.SerializeToString())
