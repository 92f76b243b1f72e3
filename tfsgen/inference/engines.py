"""One interface for calling a signature on any runtime. Each engine imports only its own library.

No engine keeps a file open or mapped: Windows could then not rename or replace its directory.
"""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from tfsgen.serialization.manifest import MANIFEST_FILE, Manifest
from tfsgen.serialization.model_directory import Graphs
from tfsgen.utils.arrays import Arrays
from tfsgen.utils.errors import make_unknown_name_error
from tfsgen.utils.parallel import count_usable_cores, iter_batches

EXPORT_FORMATS = ("savedmodel", "serving", "onnx", "tflite")
TASK_SIGNATURE = "classifier"  # Of a one-file export. It is also the stem of that file's name.
TASK_TFLITE_FILE, DYNAMIC_TFLITE_FILE = f"{TASK_SIGNATURE}.tflite", "model.tflite"
ONNX_WEIGHTS_FILE = "weights.bin"

# A batch of this many pixels a thread stays in the CPU caches.
_PIXELS_PER_THREAD = 16 * 28 * 28
_MIN_BATCH_SIZE = 4
# A TensorFlow call has a far higher overhead, so it gets the batch size of this many threads.
_TENSORFLOW_THREAD_EQUIVALENT = 8
_ONNX_LOG_ERRORS_ONLY = 3
_DYNAMIC_AXIS = -1  # In a TFLite shape signature.


class Engine(Protocol):
    """Runs the signatures of one model. It is thread-safe.

    Attributes:
        threads: The threads of one call, or None if all calls share TensorFlow's pool.
    """

    threads: int | None

    def __call__(self, signature: str, /, **inputs: np.ndarray) -> Arrays:
        """Runs `signature` on the named input arrays, and returns the named output arrays."""


def choose_batch_size(engine: Engine, image_size: int) -> int:
    """Chooses the batch size for an engine.

    Args:
        engine: The engine that will process the images.
        image_size: The height and width of an image, in pixels.

    Returns:
        The number of images to pass in one call.
    """
    thread_count = engine.threads or _TENSORFLOW_THREAD_EQUIVALENT
    return max(_MIN_BATCH_SIZE, _PIXELS_PER_THREAD * thread_count // image_size**2)


class TensorFlowEngine:
    """Runs the signatures of a Keras model or of a SavedModel.

    Args:
        signatures: Callables from named tensors to named tensors, by signature name.
        owner: The object that owns their variables. The engine keeps it alive.
    """

    threads: int | None = None

    def __init__(self, signatures: Mapping[str, Any], owner: object) -> None:
        import tensorflow as tf

        # Recent GPUs otherwise round float32 products to a 10-bit mantissa, and no export matches.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        self.signatures, self._owner = signatures, owner

    @classmethod
    def open(cls, directory: Path) -> TensorFlowEngine:
        """Loads the SavedModel in `directory`."""
        import tensorflow as tf

        loaded = tf.saved_model.load(str(directory))
        return cls(loaded.signatures, loaded)

    def __call__(self, signature: str, /, **inputs: np.ndarray) -> Arrays:
        outputs = self.signatures[signature](**inputs)
        return {name: tensor.numpy() for name, tensor in outputs.items()}


class OnnxEngine:
    """Runs one ONNX graph for each signature. A session is created on first use.

    Args:
        graphs: A directory with SIGNATURE.onnx files, or the graphs of a stored model.
        weights: The arrays that a stored model's graphs refer to. Empty for a directory.
        threads: The threads of one call. None uses every core.
    """

    def __init__(self, graphs: Path | Graphs, weights: Arrays, threads: int | None) -> None:
        self.threads: int | None = threads or count_usable_cores()
        self._graphs, self._weights = graphs, weights
        self._sessions: dict[str, Any] = {}
        self._sessions_lock = threading.Lock()
        self._initializers: list[Any] = []  # Sessions point into these, and do not own them.

    def _create_session(self, signature: str) -> Any:
        from onnxruntime import InferenceSession, OrtValue, SessionOptions

        options = SessionOptions()
        options.log_severity_level = _ONNX_LOG_ERRORS_ONLY
        options.intra_op_num_threads = self.threads
        # Idle threads of one signature's session would take the cores from the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if isinstance(self._graphs, Path):
            graph = (self._graphs / f"{signature}.onnx").read_bytes()
            # Given a path, ONNX Runtime would memory-map the weights. From memory it copies them.
            if (weights_file := self._graphs / ONNX_WEIGHTS_FILE).exists():
                content = np.fromfile(weights_file, np.uint8)
                options.add_external_initializers_from_files_in_memory(
                    [ONNX_WEIGHTS_FILE], [content], [content.size]
                )
        else:
            graph, names = self._graphs.contents[signature], self._graphs.uses[signature]
            arrays = (np.asarray(self._weights[name], np.float32, order="C") for name in names)
            values = [OrtValue.ortvalue_from_numpy(array) for array in arrays]
            self._initializers += values
            if names:
                options.add_external_initializers(names, values)
        return InferenceSession(graph, options, ["CPUExecutionProvider"])

    def __call__(self, signature: str, /, **inputs: np.ndarray) -> Arrays:
        with self._sessions_lock:
            if signature not in self._sessions:
                self._sessions[signature] = self._create_session(signature)
        session = self._sessions[signature]
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, inputs), strict=True))


class TfliteEngine:
    """Runs a TFLite file. An input that is shorter than a static axis is padded with zeros.

    Args:
        file: The .tflite file.
        threads: The threads of one call. None uses every core.
        batch_inputs: The batch input of each signature that declares one. If its batch axis is
            static, it is split into batches of that size, and the outputs are concatenated.
    """

    def __init__(
        self, file: Path, threads: int | None, batch_inputs: Mapping[str, str] | None = None
    ) -> None:
        self.threads: int | None = threads or count_usable_cores()
        self._content, self._batch_inputs = file.read_bytes(), batch_inputs or {}
        # An interpreter has one set of buffers, so each concurrent call takes its own.
        self._idle_interpreters = [self._create_interpreter()]

    def _create_interpreter(self) -> tuple[Any, dict[str, _SignatureRunner]]:
        """Returns an interpreter, and an empty cache for its runners."""
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(model_content=self._content, num_threads=self.threads), {}

    def __call__(self, signature: str, /, **inputs: np.ndarray) -> Arrays:
        try:
            interpreter, runners = self._idle_interpreters.pop()
        except IndexError:
            interpreter, runners = self._create_interpreter()
        if signature not in runners:
            runners[signature] = _SignatureRunner(
                interpreter.get_signature_runner(signature), self._batch_inputs.get(signature)
            )
        outputs = runners[signature].run(inputs)
        self._idle_interpreters.append((interpreter, runners))
        return outputs


class _SignatureRunner:
    """Fits inputs to the static axes of one TFLite signature."""

    def __init__(self, runner: Any, batch_input: str | None) -> None:
        self._runner, self._batch_input = runner, batch_input
        self._shapes = {
            name: details["shape_signature"].tolist()
            for name, details in runner.get_input_details().items()
        }

    def run(self, inputs: Arrays) -> Arrays:
        batch_input = self._batch_input
        if batch_input is None or self._shapes[batch_input][0] == _DYNAMIC_AXIS:
            return self._run_padded(inputs)
        rows, batch_size = inputs[batch_input], self._shapes[batch_input][0]
        results = [
            self._run_padded(inputs | {batch_input: batch})
            for batch in iter_batches(rows, batch_size)
        ]
        return {
            name: np.concatenate([result[name] for result in results])[: len(rows)]
            for name in results[0]
        }

    def _run_padded(self, inputs: Arrays) -> Arrays:
        padded = {name: _pad_to_shape(array, self._shapes[name]) for name, array in inputs.items()}
        return dict(self._runner(**padded))


def _pad_to_shape(array: np.ndarray, shape: list[int]) -> np.ndarray:
    widths = [
        (0, 0 if expected == _DYNAMIC_AXIS else expected - actual)
        for expected, actual in zip(shape, array.shape, strict=True)
    ]
    return np.pad(array, widths) if any(after for _, after in widths) else array


class FixedTaskEngine:
    """Presents a one-file export as a classifier whose features are the class probabilities.

    Args:
        export: The engine of the export, which has the single signature `TASK_SIGNATURE`.
    """

    def __init__(self, export: Engine) -> None:
        self.threads, self._export = export.threads, export

    def __call__(self, signature: str, /, **inputs: np.ndarray) -> Arrays:
        if signature != "embed":
            return {"probabilities": inputs["features"]}
        outputs = self._export(TASK_SIGNATURE, images=convert_to_rgb(inputs["images"]))
        return {"features": outputs["probabilities"]}


def convert_to_rgb(images: np.ndarray) -> np.ndarray:
    """Repeats the channel of greyscale images.

    Args:
        images: [..., 1] or [..., 3], of any dtype.

    Returns:
        [..., 3], of the same dtype.
    """
    return images.repeat(3 // images.shape[-1], -1)


def open_export(directory: Path, manifest: Manifest) -> Engine:
    """Opens an export on the runtime of its format.

    Args:
        directory: The export's directory.
        manifest: Its manifest, from `read_manifest`.

    Returns:
        An engine with the model's signatures. For a one-file export, a `FixedTaskEngine`.
    """
    if manifest.format not in EXPORT_FORMATS:
        raise make_unknown_name_error(
            f"format in {directory / MANIFEST_FILE}", manifest.format, EXPORT_FORMATS
        )
    directory, threads = directory.absolute(), manifest.config.spec.threads_per_call
    engine: Engine
    if manifest.format == "tflite":
        file_name = TASK_TFLITE_FILE if manifest.classes else DYNAMIC_TFLITE_FILE
        engine = TfliteEngine(directory / file_name, threads, manifest.batch_inputs)
    elif manifest.format == "onnx":
        engine = OnnxEngine(directory, {}, threads)
    else:
        engine = TensorFlowEngine.open(directory)
    return FixedTaskEngine(engine) if manifest.classes else engine
