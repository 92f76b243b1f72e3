"""manifest.json: everything that a program needs in order to use an export without tfsgen."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from tfsgen.data.seen import TrainingClassRecord
from tfsgen.models.config import Config
from tfsgen.preprocessing import ink
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.serialization import migrations
from tfsgen.serialization.descriptions import read_description, read_seen, write_seen
from tfsgen.serialization.migrations.manifests import upgrade_manifest
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import write_json
from tfsgen.utils.outputs import OutputDirectory, list_file_names

MANIFEST_FILE = "manifest.json"
MANIFEST_VERSION = 3
EXPORT_DIRECTORY = OutputDirectory(
    "an export",
    MANIFEST_FILE,
    frozenset({"format_version", "format", "kind", "files", "config", "seen"}),
)
_PAD_STEP = "pad to a square, centred, with the mean of the four corner pixels"
_FIT_STEPS = {
    "crop": ["crop the central square"],
    "pad": [_PAD_STEP],
    "stretch": [],
    "ink": ["unless is_clean returns 1, replace the image with find_ink's drawing", _PAD_STEP],
}
_BACKGROUND_STEPS = {
    "white": "composite transparent pixels on white",
    "auto": (
        "composite transparent pixels on white, or on black if no channel of any pixel on white "
        f"is at or below {ink.LIGHT_INK_LEVEL}"
    ),
}
_WHITE_LEVEL_TYPES = ("16-bit integer", "wider integer", "float")  # As in `white_levels`.


class Manifest(NamedTuple):
    """The part of a manifest that tfsgen reads back.

    Attributes:
        format: "savedmodel", "onnx", "tflite" or "serving".
        source_model: The name of the exported run or ready model.
        config: The model's config. In a one-file export it has the task's preprocessing.
        seen: The classes that the model was trained and validated on.
        weights_id: The ID of the weights, or None if the export records none.
        classes: The labels of a one-file export, in the order of its probabilities. Else empty.
        batch_inputs: The batch input of each signature that has one. It is read from the
            `signatures` entry, and ignored by `write_manifest`.
    """

    format: str
    source_model: str
    config: Config
    seen: TrainingClassRecord
    weights_id: str | None
    classes: tuple[Any, ...] = ()
    batch_inputs: Mapping[str, str] = MappingProxyType({})


def write_manifest(
    directory: Path,
    manifest: Manifest,
    entries: Mapping[str, Any],
    input_spec: ImageSpec | None = None,
) -> None:
    """Writes manifest.json, which lists every file that is in `directory` by then.

    Args:
        directory: The export's directory.
        manifest: What identifies the model.
        entries: Further JSON values, such as `signatures` and `parity`.
        input_spec: The images that the export takes, if its graph does part of the preprocessing.
            By default they are the model's own input.
    """
    config = manifest.config
    seen_entries = write_seen(directory, manifest.seen)
    content = {
        "format_version": MANIFEST_VERSION,
        "format": manifest.format,
        "kind": config.kind,
        "source_model": manifest.source_model,
        "weights_id": manifest.weights_id,
        "files": {name: (directory / name).stat().st_size for name in list_file_names(directory)},
        **_describe_preprocessing(input_spec or config.image),
        **_describe_ink_graphs(config.image),
        **(
            {"classes": manifest.classes}
            if manifest.classes
            else config.spec.get_manifest_entries()
        ),
        **entries,
        # An export is distributed, so it contains no path of the machine that wrote it.
        "config": config.replace(dataset=Path(config.training.dataset).name).to_dict(),
    }
    write_json(directory / MANIFEST_FILE, content | seen_entries)


def _describe_preprocessing(spec: ImageSpec) -> dict[str, Any]:
    color_space = "grey (0.299 R + 0.587 G + 0.114 B)" if spec.channels == 1 else "RGB"
    white_level_steps = [
        f"in a {image_type} image, take {white_level:g} as white"
        for image_type, white_level in zip(_WHITE_LEVEL_TYPES, spec.white_levels, strict=False)
        if white_level
    ]
    steps = [
        "apply the EXIF orientation",
        *white_level_steps,
        "scale to 8 bits",
        *([] if spec.literal_levels else ["convert to sRGB"]),
        _BACKGROUND_STEPS[spec.background],
        f"convert to {color_space}",
        *_FIT_STEPS[spec.fit],
        f"resize to the square with an antialiased {spec.filter} filter",
    ]
    return {
        # Programs pass the keys of `image` as keyword arguments, so new settings go beside it.
        "image": {"size": spec.size, "channels": spec.channels, "fit": spec.fit, "steps": steps},
        "filter": spec.filter,
        "background": spec.background,
        "white_levels": spec.white_levels,
    }


def _describe_ink_graphs(spec: ImageSpec) -> dict[str, Any]:
    if spec.fit != "ink":
        return {}
    settings = {
        "stroke": spec.stroke,
        "glance": ink.PRECHECK_SIZE,
        "canvas": ink.CANVAS_SIZE,
        "light": ink.LIGHT_INK_LEVEL,
        "most_clutter": ink.MAX_PHOTO_SCORE,
    }
    return {"ink": settings}


def read_manifest(directory: Path) -> Manifest:
    """Reads the manifest of any supported version, and checks the size of each listed file.

    Args:
        directory: The export's directory.

    Returns:
        The manifest, upgraded to the current version.
    """
    stored = read_description(directory / MANIFEST_FILE, MANIFEST_VERSION, EXPORT_DIRECTORY.keys)
    for name, expected_size in stored["files"].items():
        file = directory / name
        if not file.exists() or file.stat().st_size != expected_size:
            raise InputError(f"{file} is missing or incomplete. Copy the whole export again.")
    stored = upgrade_manifest(stored)
    return Manifest(
        format=stored["format"],
        source_model=stored["source_model"],
        config=migrations.read_config(stored["config"]),
        seen=read_seen(directory, stored),
        weights_id=stored["weights_id"],
        classes=tuple(stored.get("classes", ())),
        batch_inputs={
            name: description["batch_input"]
            for name, description in stored["signatures"].items()
            if description["batch_input"]
        },
    )
