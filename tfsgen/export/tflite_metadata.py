"""TFLite metadata for an image classifier, as MediaPipe and Android Studio read it.

The libraries that write it depend on OpenCV, or have no build for this Python version. Each table
is therefore written here as a dict from the field's slot in `metadata_schema.fbs` to its value.
"""

import io
import zipfile
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfsgen.export.flatbuffer import pack_model, unpack_model

_LABELS_FILE = "labels.txt"
_FILE_IDENTIFIER, _MIN_PARSER_VERSION = b"M001", "1.0.0"
_OFFSET_BYTES = 4
# Values of the schema's enums and union tags.
_FEATURE_PROPERTIES, _IMAGE_PROPERTIES = 1, 2
_COLOR_SPACE_RGB = 1
_NORMALIZATION_OPTIONS = 1
_TENSOR_AXIS_LABELS = 2


def add_classifier_metadata(content: bytes, labels: Sequence[str]) -> bytes:
    """Declares an RGB image input and a labelled score output, and appends the label file.

    Args:
        content: A TFLite file with one uint8 [image, height, width, 3] input and one float32
            [image, class] output.
        labels: The label of each class, in the order of the output.

    Returns:
        The file with its metadata.
    """
    model = unpack_model(content)
    entry = schema.MetadataT("TFLITE_METADATA", len(model.buffers))
    model.buffers.append(schema.BufferT(list(_build_metadata())))
    model.metadata = [*(model.metadata or ()), entry]
    stream = io.BytesIO(pack_model(model))
    # Readers look for the associated files in a zip archive at the end of the file.
    with zipfile.ZipFile(stream, "a") as archive:
        lines = "".join(" ".join(label.splitlines()) + "\n" for label in labels)
        archive.writestr(zipfile.ZipInfo(_LABELS_FILE), lines.encode(errors="backslashreplace"))
    return stream.getvalue()


def _build_metadata() -> bytes:
    # NormalizationOptions: mean, std. The graph scales the pixels itself.
    identity = {0: np.zeros(1, np.float32), 1: np.ones(1, np.float32)}
    # TensorMetadata: 0 name, 3 content, 4 process_units, 6 associated_files.
    image_tensor = {
        0: "image",
        3: {0: _IMAGE_PROPERTIES, 1: {0: _COLOR_SPACE_RGB}},
        4: [{0: _NORMALIZATION_OPTIONS, 1: identity}],
    }
    score_tensor = {
        0: "probability",
        3: {0: _FEATURE_PROPERTIES, 1: {}},
        6: [{0: _LABELS_FILE, 2: _TENSOR_AXIS_LABELS}],
    }
    # SubGraphMetadata: 2 input_tensor_metadata, 3 output_tensor_metadata.
    subgraph = {2: [image_tensor], 3: [score_tensor]}
    # ModelMetadata: 0 name, 3 subgraph_metadata, 7 min_parser_version.
    root = {0: "tfsgen classifier", 3: [subgraph], 7: _MIN_PARSER_VERSION}
    builder = flatbuffers.Builder()
    builder.Finish(_write_value(builder, root), _FILE_IDENTIFIER)
    return bytes(builder.Output())


def _write_value(builder: Any, value: Any) -> int:
    """Returns the offset of `value`. A dict is a table, in which an int is a one-byte field."""
    if isinstance(value, str):
        return int(builder.CreateString(value))
    if isinstance(value, np.ndarray):
        return int(builder.CreateNumpyVector(value))
    if isinstance(value, list):
        item_offsets = [_write_value(builder, item) for item in value]
        builder.StartVector(_OFFSET_BYTES, len(item_offsets), _OFFSET_BYTES)
        for offset in reversed(item_offsets):
            builder.PrependUOffsetTRelative(offset)
        return int(builder.EndVector())
    field_offsets = {
        slot: _write_value(builder, field)
        for slot, field in value.items()
        if not isinstance(field, int)
    }
    builder.StartObject(max(value, default=-1) + 1)
    for slot, field in value.items():
        if slot in field_offsets:
            builder.PrependUOffsetTRelativeSlot(slot, field_offsets[slot], 0)
        else:
            builder.PrependUint8Slot(slot, field, 0)
    return int(builder.EndObject())
