"""The TFLite writer: one file with dynamic shapes and one with static shapes, builtin ops only."""

import timeit
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfsgen.data.dataset import Split
from tfsgen.evaluation import quantized
from tfsgen.evaluation.target import EvaluationTarget, open_model_target
from tfsgen.export.gpu_delegate_rewrites import rewrite_for_gpu_delegate
from tfsgen.export.int8 import list_float_tensors, mark_int8_layers
from tfsgen.export.parity import check_parity, iter_synthetic_cases
from tfsgen.export.savedmodel import write_savedmodel
from tfsgen.inference.engines import DYNAMIC_TFLITE_FILE, Engine, TensorFlowEngine, TfliteEngine
from tfsgen.inference.loading import StoredModel
from tfsgen.layers import private
from tfsgen.layers.signature import Signature
from tfsgen.models.spec import SignatureSizes
from tfsgen.preprocessing.framing import resize_images
from tfsgen.utils.arrays import Arrays
from tfsgen.utils.errors import InputError, ParityError, make_unknown_name_error, require_at_least
from tfsgen.utils.files import PathLike, create_temporary_directory

QUANTIZATIONS = ("float16", "dynamic", "int8")
STATIC_FILE = "static.tflite"
_MAX_STATIC_IMAGES = 2048
_MAX_CALIBRATION_TASKS, _MAX_CALIBRATION_PIXELS = 24, 2**22
_IMAGES_PER_CALIBRATION_TASK = 16
_DYNAMIC_CALIBRATION_SIZES = SignatureSizes(
    5, 5, 16
)  # The calibrator takes one shape for each signature.
_LATENCY_REPEATS = 15

# Returns an iterator of (signature name, inputs), from which activation ranges are measured.
type CalibrationData = Callable[[], Iterator[tuple[str, Arrays]]]


@dataclass(frozen=True)
class TfliteOptions:
    """The settings of a TFLite export. They are validated on construction.

    Attributes:
        judge: Scores the quantized files and the Keras model on validation classes.
        quantize: One of `QUANTIZATIONS`, or None for float32.
        max_ways: The number of classes in the static file.
        max_shots: The number of images in a class, or of a generator's inputs, in the static file.
        dataset: The data for calibration and scoring. None selects the model's own.
        data_dir: The directory of the benchmarks' files.
    """

    judge: quantized.ScoreFunction
    quantize: str | None
    max_ways: int
    max_shots: int
    dataset: PathLike | None
    data_dir: PathLike | None

    def __post_init__(self) -> None:
        if self.quantize not in (None, *QUANTIZATIONS):
            raise make_unknown_name_error("quantize", self.quantize, QUANTIZATIONS)
        require_at_least("max_ways", self.max_ways, 2)
        require_at_least("max_shots", self.max_shots, 1)
        if (image_count := self.max_ways * self.max_shots) > _MAX_STATIC_IMAGES:
            raise InputError(
                f"max_ways times max_shots may be at most {_MAX_STATIC_IMAGES:,}, got "
                f"{image_count:,}. Lower them, and run larger tasks on {DYNAMIC_TFLITE_FILE}."
            )


def write_tflite(
    model: Any,
    engine: TensorFlowEngine,
    directory: Path,
    stored: StoredModel,
    options: TfliteOptions,
) -> dict[str, Any]:
    """Writes and verifies both files.

    Args:
        model: The Keras model.
        engine: Its engine, with signatures of dynamic shapes.
        directory: An empty directory.
        stored: The stored form of `model`, which names its dataset.
        options: The quantization and the static sizes.

    Returns:
        The manifest's `quantize` and `static`, and `parity` or, if quantized, `quality`.
    """
    static_sizes = model.config.spec.get_static_sizes(options.max_ways, options.max_shots)
    static_signatures = model.create_signatures(static_sizes)
    variants = {
        DYNAMIC_TFLITE_FILE: (engine.signatures, SignatureSizes()),
        STATIC_FILE: (static_signatures, static_sizes),
    }
    validation = _open_validation_data(stored, options) if options.quantize else None
    exports: dict[str, Engine] = {}
    for file_name, (signatures, sizes) in variants.items():
        calibration_data = None
        if validation and options.quantize == "int8":
            signatures = mark_int8_layers(signatures, model)
            train = validation.dataset.split("train")
            calibration_data = partial(_iter_calibration_calls, model, engine, sizes, train)
        content = convert_to_tflite(signatures, directory, options.quantize, calibration_data)
        file = directory / file_name
        file.write_bytes(rewrite_for_gpu_delegate(content) if file_name == STATIC_FILE else content)
        exports[file_name] = TfliteEngine(file, None, get_batch_inputs(signatures))

    entries: dict[str, Any] = {"quantize": options.quantize}
    if validation:
        engines = {"keras": engine, **exports}
        models = {name: StoredModel(directory, model.config, x) for name, x in engines.items()}
        entries["quality"] = _check_quality(models, validation, static_sizes, options)
    else:
        parities = [
            check_parity(exports[name], iter_synthetic_cases(model, engine, sizes), "tflite")
            for name, (_, sizes) in variants.items()
        ]
        entries["parity"] = {kind: max(parity[kind] for parity in parities) for kind in parities[0]}
    entries["static"] = {
        "file": STATIC_FILE,
        "max_ways": static_sizes.ways,
        "max_shots": static_sizes.shots,
        "batch": static_sizes.batch,
        "milliseconds_per_image": _measure_static_latency(model, engine, directory, static_sizes),
        "signatures": {name: x.describe() for name, x in static_signatures.items()},
    }
    return entries


def get_batch_inputs(signatures: Mapping[str, Signature]) -> dict[str, str]:
    """Returns the batch input of each signature that declares one, as `TfliteEngine` takes them."""
    return {name: x.batch_input for name, x in signatures.items() if x.batch_input}


def convert_to_tflite(
    signatures: Mapping[str, Signature],
    work_directory: Path,
    quantize: str | None = None,
    calibration_data: CalibrationData | None = None,
) -> bytes:
    """Converts signatures to one TFLite file with builtin ops only.

    Args:
        signatures: The functions, by name. For int8 they must come from `mark_int8_layers`.
        work_directory: A temporary SavedModel is written in it.
        quantize: One of `QUANTIZATIONS`, or None for float32.
        calibration_data: Representative calls. Only int8 needs them.

    Returns:
        The content of the file.
    """
    with create_temporary_directory(work_directory) as saved_model:
        write_savedmodel(signatures, saved_model)
        converter = tf.lite.TFLiteConverter.from_saved_model(str(saved_model), list(signatures))
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        if quantize:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if quantize == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if quantize != "int8":
            return bytes(converter.convert())
        converter.representative_dataset = calibration_data
        calibrated = private.calibrate_tflite_model(converter)
    return private.quantize_tflite_model(calibrated, list_float_tensors(calibrated))


def measure_milliseconds(function: Callable[[], object]) -> float:
    """Returns the median duration of a call of `function`, on this machine under its load."""
    return 1000 * float(np.median(timeit.repeat(function, number=1, repeat=_LATENCY_REPEATS)))


def _open_validation_data(stored: StoredModel, options: TfliteOptions) -> EvaluationTarget:
    # A ready backbone has no dataset. Any images reveal the error of rounded weights, but int8
    # calibration needs images of the real domain.
    accepts_any_images = not stored.config.training.dataset and options.quantize != "int8"
    dataset = options.dataset or ("glyphs" if accepts_any_images else None)
    return open_model_target(stored, dataset, "validation", options.data_dir)


def _iter_calibration_calls(
    model: Any, engine: Engine, sizes: SignatureSizes, split: Split
) -> Iterator[tuple[str, Arrays]]:
    """Generates tasks of real images. They have one padded shape, and masks vary their size."""
    rng, spec = np.random.default_rng(0), model.config.image
    padded_sizes = sizes if sizes.shots else _DYNAMIC_CALIBRATION_SIZES
    ways, shots = padded_sizes.ways or 1, padded_sizes.shots or 1
    pixels_per_task = ways * shots * spec.size**2
    task_count = np.clip(_MAX_CALIBRATION_PIXELS // pixels_per_task, 1, _MAX_CALIBRATION_TASKS)
    for _ in range(task_count):
        rows = rng.choice(split.rows, _IMAGES_PER_CALIBRATION_TASK)
        images = resize_images(split.images[rows], spec)
        task_sizes = SignatureSizes(ways, int(rng.integers(shots)) + 2, None)
        for case in model.generate_parity_cases(engine, padded_sizes, task_sizes, images):
            yield case.signature, case.inputs


def _check_quality(
    models: Mapping[str, StoredModel],
    validation: EvaluationTarget,
    sizes: SignatureSizes,
    options: TfliteOptions,
) -> dict[str, Any]:
    """Returns the manifest's `quality`, or raises if a file scores too far below Keras."""
    metric, scores = options.judge(models, validation, sizes)
    allowed_loss = quantized.ALLOWED_LOSS[metric]
    for name, score in scores.items():
        if name != "keras" and not score >= scores["keras"] - allowed_loss:
            alternative = "" if options.quantize == "float16" else ", or use --quantize=float16"
            raise ParityError(
                f"Quantizing failed: {name} has {metric} {score:.3f} on validation classes "
                f"against Keras' {scores['keras']:.3f}, and may lose {allowed_loss:g}. "
                f"It was not written. Omit --quantize{alternative}."
            )
    return {"metric": metric, **scores}


def _measure_static_latency(
    model: Any, reference: Engine, directory: Path, sizes: SignatureSizes
) -> float:
    """Returns the milliseconds for one image in the static file, on one thread."""
    export = TfliteEngine(directory / STATIC_FILE, threads=1)
    signature = model.config.spec.benchmark_signature
    cases = iter_synthetic_cases(model, reference, sizes)
    inputs = next(case.inputs for case in cases if case.signature == signature)
    return round(measure_milliseconds(lambda: export(signature, **inputs)) / (sizes.batch or 1), 3)
