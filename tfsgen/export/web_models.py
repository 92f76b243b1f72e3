"""Writes a model as the web app runs it: one fixed-shape TFLite file, and its manifest."""

import shutil
from pathlib import Path
from typing import Any

from tfsgen.data.seen import TrainingClassRecord
from tfsgen.inference.engines import TfliteEngine
from tfsgen.inference.loading import StoredModel, create_keras_engine
from tfsgen.models.classifier.config import ClassifierConfig
from tfsgen.models.classifier.spec import ClassifierSpec
from tfsgen.models.config import Config
from tfsgen.models.spec import SignatureSizes
from tfsgen.serialization.manifest import MANIFEST_FILE, Manifest, write_manifest
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import read_json, write_json

_MODEL_FILE = "static.tflite"
_INK_FILE = "ink.tflite"
_GENERATED_PHOTO_SIZE = 256
_MAX_WAYS, _MAX_SHOTS = 10, 20  # For a generator, and a classifier that cannot average examples.
# By the suffix of their signatures. Adaptation takes the time of the padded task, so there is one
# shape for few classes and one for many.
_TASK_SIZES = {
    "": SignatureSizes(ways=10, shots=25, batch=1),
    "_many": SignatureSizes(ways=64, shots=5, batch=1),
}
_PARITY_TASK_SIZES = SignatureSizes(ways=3, shots=4, batch=1)


def get_domain(config: Config) -> str:
    """Returns the kind of project that the app uses a model for: "drawings" or "photos"."""
    return "drawings" if config.preprocessing.channels == 1 else "photos"


def write_web_model(stored: StoredModel, directory: Path) -> dict[str, Any]:
    """Writes the files that `load` in models.js reads.

    Args:
        stored: A run, which is converted, or a TFLite export, which is copied.
        directory: The directory to create.

    Returns:
        The model's entry in site.json, without its location.
    """
    config = stored.config
    directory.mkdir()
    if stored.weights:
        manifest = _convert_run(stored, directory)
    else:
        manifest = _copy_export(stored.path, directory)
    entry: dict[str, Any] = {"kind": config.kind, "domain": get_domain(config)}
    if isinstance(config, ClassifierConfig):
        manifest["shares_rows"] = _can_average_examples(config)
        start, stop = config.spec.main_features.start or 0, config.spec.main_features.stop
        entry["main_features"] = [start] if stop is None else [start, stop]  # For JS's `slice`.
    write_json(directory / MANIFEST_FILE, manifest)
    return entry


def _can_average_examples(config: ClassifierConfig) -> bool:
    """Whether a support row may be the mean of several examples, with their count as its mask."""
    has_row_limit = config.spec.max_support_rows < ClassifierSpec.max_support_rows
    return config.spec.uses_class_means or has_row_limit


def _copy_export(export_directory: Path, directory: Path) -> dict[str, Any]:
    """Copies a TFLite export's static file, and returns its manifest."""
    manifest: dict[str, Any] = read_json(export_directory / MANIFEST_FILE)
    if manifest["format"] != "tflite":
        raise InputError(
            f"--model={export_directory} is a {manifest['format']} export. "
            "Expected a run or a tflite export."
        )
    static = manifest["static"]
    shutil.copy(export_directory / static["file"], directory)
    if "ink" in manifest:
        shutil.copy(export_directory / _INK_FILE, directory)
    static["tasks"] = [{"ways": static["max_ways"], "shots": static["max_shots"], "suffix": ""}]
    return manifest


def _convert_run(stored: StoredModel, directory: Path) -> dict[str, Any]:
    """Converts a run to TFLite, checks the file against Keras, and returns its manifest."""
    from tfsgen.export.exporter import copy_ink_graphs
    from tfsgen.export.parity import check_parity, make_synthetic_images
    from tfsgen.export.tflite import convert_to_tflite

    keeps_input_size = getattr(stored.config.spec, "keeps_input_size", False)
    stored = stored.resize(_GENERATED_PHOTO_SIZE if keeps_input_size else None)
    config, model = stored.config, stored.get_keras_model()
    if isinstance(config, ClassifierConfig) and _can_average_examples(config):
        sizes_by_suffix = _TASK_SIZES
    else:
        sizes_by_suffix = {"": config.spec.get_static_sizes(_MAX_WAYS, _MAX_SHOTS)}

    signatures: dict[str, Any] = {}
    parity_cases = []
    reference_engine, parity_images = (
        create_keras_engine(model),
        make_synthetic_images(config.image),
    )
    for suffix, sizes in sizes_by_suffix.items():
        # `embed` does not depend on the task's shape, so the file has it once.
        names = [name for name in config.spec.inference_signatures if not suffix or name != "embed"]
        model_signatures = model.create_signatures(sizes)
        signatures |= {name + suffix: model_signatures[name] for name in names}
        parity_cases += [
            case._replace(signature=case.signature + suffix)
            for case in model.generate_parity_cases(
                reference_engine, sizes, _PARITY_TASK_SIZES, parity_images
            )
            if case.signature in names
        ]
    (directory / _MODEL_FILE).write_bytes(convert_to_tflite(signatures, directory))
    check_parity(TfliteEngine(directory / _MODEL_FILE, None), parity_cases, "web")
    copy_ink_graphs(config.image, "tflite", directory)

    static = {
        "file": _MODEL_FILE,
        "max_shots": sizes_by_suffix[""].shots,
        "batch": sizes_by_suffix[""].batch,
        "tasks": [
            {"ways": sizes.ways, "shots": sizes.shots, "suffix": suffix}
            for suffix, sizes in sizes_by_suffix.items()
        ],
        "signatures": {name: signature.describe() for name, signature in signatures.items()},
    }
    manifest = Manifest("tflite", stored.name, config, TrainingClassRecord(), stored.weights_id)
    write_manifest(directory, manifest, {"static": static})
    return dict(read_json(directory / MANIFEST_FILE))
