"""Reads and edits a TFLite file as the mutable objects of its schema."""

from collections.abc import Sequence
from typing import Any

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

_FILE_IDENTIFIER = b"TFL3"


def unpack_model(content: bytes) -> Any:
    """Parses the bytes of a TFLite file into a `schema.ModelT`."""
    return schema.ModelT.InitFromPackedBuf(content)


def pack_model(model: Any) -> bytes:
    """Serializes a `schema.ModelT` to the bytes of a TFLite file."""
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), _FILE_IDENTIFIER)
    return bytes(builder.Output())


def set_default_input_shape(content: bytes, shape: Sequence[int]) -> bytes:
    """Sets the shape that a dynamic input has until a program resizes it.

    The converter sets each dynamic axis to 1. MediaPipe resizes its images to this default shape.

    Args:
        content: A TFLite file with one input.
        shape: The default shape. The input's dynamic axes stay dynamic.

    Returns:
        The modified file.
    """
    model = unpack_model(content)
    graph = model.subgraphs[0]
    (input_index,) = graph.inputs
    graph.tensors[input_index].shape = list(shape)
    return pack_model(model)
