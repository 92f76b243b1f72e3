"""Export a model to SavedModel, ONNX, TFLite or TensorFlow Serving, checked against Keras.

tfsgen export --backbone=mobilenet --support=photos/ --format=tflite
tfsgen export --model=runs/mine --format=tflite --out=dist/
"""

from functools import partial
from pathlib import Path
from typing import Any, TextIO

from absl import flags

from tfsgen.cli import common
from tfsgen.utils.errors import InputError
from tfsgen.utils.processes import run_in_subprocess

_TASK_ARGUMENTS = ("format", "out", "quantize")
_MODEL_ARGUMENTS = ("max_ways", "max_shots", "size", "dataset", "data_dir")
_BYTES_PER_MEGABYTE = 1e6


def define(values: flags.FlagValues) -> None:
    """Defines the flags of `export` in `values`."""
    common.define_own_classes(values, "Or a saved task. Its classes go inside the export.")
    flags.DEFINE_string(
        "format",
        None,
        "Any of savedmodel,onnx,tflite,serving [the first three; with --support, onnx,tflite].",
        values,
    )
    flags.DEFINE_string(
        "out", "dist", "The output directory. Each format gets a subdirectory.", values
    )
    flags.DEFINE_string(
        "quantize",
        None,
        "TFLite: float16, dynamic or int8. With --support, also none or weights.",
        values,
    )
    for name, default, help_text in (
        ("max_ways", 10, "TFLite: the number of classes in the static file."),
        ("max_shots", 10, "TFLite: the number of images per class in the static file."),
        ("size", None, "A generator's image size in the static file and in Serving [the model's]."),
    ):
        flags.DEFINE_integer(name, default, help_text, flag_values=values)
    flags.DEFINE_string(
        "dataset", None, "The data that calibrates and checks quantization [the model's].", values
    )
    common.define_data_dir(values)


def run(values: flags.FlagValues, output: TextIO) -> None:
    """Exports the model that the parsed flags name, and prints one line a format to `output`."""
    from tfsgen.serialization.manifest import MANIFEST_FILE
    from tfsgen.utils.files import read_json

    model = common.load_model(
        common.get_model_name(values), "classifier" if values.support else None
    )
    options = common.get_given_flags(values, *_TASK_ARGUMENTS, *_MODEL_ARGUMENTS)
    if values.support:
        for name in options.keys() & _MODEL_ARGUMENTS:
            raise InputError(
                f"--{name} applies only to an export that takes any classes. Omit it, or --support."
            )
        task = common.open_task(model, common.parse_paths(values.support), {})
        directories = list(task.export(**options).values())
        next_command = common.format_command("classify", model=directories[0], query="unlabelled/")
    else:
        directories = list(_export_model(model, options).values())
        next_command = common.format_usage_command(directories[-1], model.config.kind)
    for directory in directories:
        print(
            f"{directory}: {_summarize_manifest(read_json(directory / MANIFEST_FILE))}", file=output
        )
    common.print_summary(directories, next_command)


def _export_model(model: Any, options: dict[str, Any]) -> dict[str, Path]:
    """TFLite takes as long as the other formats together, so a subprocess writes those."""
    from tfsgen.api.models import choose_formats

    quantize = options.get("quantize")
    formats = choose_formats(options.get("format"), quantize)
    other_formats = [name for name in formats if name != "tflite"]
    if not other_formats or "tflite" not in formats:
        return dict(model.export(**options))
    export_others = partial(model.export, **options | {"format": other_formats, "quantize": None})
    with run_in_subprocess(export_others) as wait_for_subprocess:
        from tfsgen.export.exporter import resolve_directories

        output_directory = Path(options.get("out", "dist")).expanduser()
        directories = resolve_directories(model.stored, output_directory, formats, quantize)
        model.export(**options | {"format": "tflite"})
        wait_for_subprocess()
    return directories


def _summarize_manifest(manifest: dict[str, Any]) -> str:
    """Formats an export's size, its latency if measured, and its difference from Keras."""
    megabytes = {name: size / _BYTES_PER_MEGABYTE for name, size in manifest["files"].items()}
    if "static" in manifest:
        parts = [f"{name} {x:.2f} MB" for name, x in megabytes.items() if name.endswith(".tflite")]
    else:
        parts = [f"{sum(megabytes.values()):.2f} MB"]
    if milliseconds := manifest.get("static", manifest).get("milliseconds_per_image"):
        parts.append(f"{milliseconds} ms an image on one thread")
    if (change := manifest.get("probability_moved")) is not None:
        parts.append(f"quantization changes {change:.1%} of a prediction's probability")
    elif quality := manifest.get("quality"):
        min_score = min(quality[name] for name in megabytes if name in quality)
        parts.append(f"{quality['metric']} {min_score:.3f} against Keras' {quality['keras']:.3f}")
    else:
        differences = " and ".join(f"{x:.2g} ({kind})" for kind, x in manifest["parity"].items())
        parts.append(f"differs from Keras by at most {differences}")
    return ", ".join(parts)
