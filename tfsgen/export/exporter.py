"""Exports a model that accepts any classes. A directory appears only after it has been verified."""

import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tfsgen.export import serving
from tfsgen.export.onnx_graphs import write_onnx
from tfsgen.export.parity import check_parity, iter_synthetic_cases
from tfsgen.export.savedmodel import write_savedmodel
from tfsgen.export.tflite import TfliteOptions, write_tflite
from tfsgen.inference.engines import EXPORT_FORMATS, OnnxEngine, TensorFlowEngine
from tfsgen.inference.loading import StoredModel, create_keras_engine
from tfsgen.models.spec import SignatureSizes
from tfsgen.preprocessing import ink
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.serialization.manifest import EXPORT_DIRECTORY, Manifest, write_manifest
from tfsgen.utils.errors import InputError, make_unknown_name_error

# Takes the Keras model, its engine and an empty directory. Writes and verifies one format, and
# returns its entries of the manifest.
type Writer = Callable[[Any, TensorFlowEngine, Path], dict[str, Any]]


def export_model(
    stored: StoredModel, output_directory: Path, formats: Sequence[str], options: TfliteOptions
) -> dict[str, Path]:
    """Writes a model in each format, and verifies it against Keras.

    Args:
        stored: A model that has its weights, so not an export.
        output_directory: Each format gets a subdirectory of it.
        formats: Names from `EXPORT_FORMATS`.
        options: The settings of the TFLite format.

    Returns:
        The directory of each format.
    """
    directories = resolve_directories(stored, output_directory, formats, options.quantize)
    writers: dict[str, Writer] = {
        "savedmodel": _write_savedmodel,
        "onnx": _write_onnx,
        "tflite": partial(write_tflite, stored=stored, options=options),
        "serving": serving.write_serving,
    }
    model = stored.get_keras_model()
    engine = create_keras_engine(model)
    for format_name, final_directory in directories.items():
        with EXPORT_DIRECTORY.write(final_directory) as directory:
            signatures = {name: x.describe() for name, x in engine.signatures.items()}
            entries = {"signatures": signatures} | writers[format_name](model, engine, directory)
            copy_ink_graphs(stored.config.image, format_name, directory)
            manifest = Manifest(
                format_name, stored.name, stored.config, stored.seen, stored.weights_id
            )
            write_manifest(directory, manifest, entries)
    return directories


def resolve_directories(
    stored: StoredModel, output_directory: Path, formats: Sequence[str], quantize: str | None
) -> dict[str, Path]:
    """Validates an export request before any conversion starts.

    Args:
        stored: The model to export.
        output_directory: The parent of the formats' directories.
        formats: The requested format names.
        quantize: The requested TFLite quantization, or None.

    Returns:
        The directory that each format will be written to.
    """
    if not stored.weights:
        raise InputError(f"{stored.path} is already an export. Export from its run directory.")
    if quantize and "tflite" not in formats:
        raise InputError(
            f"--quantize={quantize} applies only to TFLite, but --format is {','.join(formats)}. "
            "Add tflite to --format, or omit --quantize."
        )
    directories = {}
    for name in formats:
        if name not in EXPORT_FORMATS:
            raise make_unknown_name_error("format", name, EXPORT_FORMATS)
        directory = output_directory / name
        if name == "serving":
            directory = serving.get_next_version_directory(directory)
        EXPORT_DIRECTORY.check(directory)
        directories[name] = directory
    return directories


def copy_ink_graphs(spec: ImageSpec, format_name: str, directory: Path) -> None:
    """Copies the stroke extraction graphs into the export of a drawing model.

    Args:
        spec: The model's input. Nothing is copied unless its `fit` is "ink".
        format_name: The export's format. The graphs exist for "onnx" and "tflite".
        directory: The export's directory.
    """
    if spec.fit == "ink":
        for file in ink.GRAPH_DIRECTORY.glob(f"*.{format_name}"):
            shutil.copyfile(file, directory / file.name)


def _write_savedmodel(model: Any, engine: TensorFlowEngine, directory: Path) -> dict[str, Any]:
    write_savedmodel(engine.signatures, directory)
    cases = iter_synthetic_cases(model, engine, SignatureSizes())
    return {"parity": check_parity(TensorFlowEngine.open(directory), cases, "savedmodel")}


def _write_onnx(model: Any, engine: TensorFlowEngine, directory: Path) -> dict[str, Any]:
    write_onnx(model, engine.signatures, directory)
    cases = iter_synthetic_cases(model, engine, SignatureSizes())
    return {"parity": check_parity(OnnxEngine(directory, {}, None), cases, "onnx")}
