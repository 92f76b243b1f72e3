"""Selects the tensors that int8 quantization applies to.

A layer opts in with the attribute `supports_int8 = True`. The convolutional networks do, and they
account for nearly all arithmetic. Masks, cosines and sampling coordinates stay in float32, because
256 levels cannot represent them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import keras
import tensorflow as tf

from tfsgen.export.flatbuffer import unpack_model
from tfsgen.layers.signature import Signature, Tensors
from tfsgen.layers.weights import list_sublayers
from tfsgen.utils.errors import InputError

# Of an op, only its name survives conversion. So the opted-in layers are traced in this name scope.
_INT8_SCOPE = "tfsgen_int8"


def mark_int8_layers(
    signatures: Mapping[str, Signature], model: keras.Layer
) -> dict[str, Signature]:
    """Marks the ops of the layers that support int8, for `list_float_tensors`.

    Args:
        signatures: Signatures of `model`, by name.
        model: The model whose sublayers declare `supports_int8`.

    Returns:
        Signatures that compute the same outputs.
    """
    layers = _find_int8_layers(model)
    if not layers:
        raise InputError(
            f"--quantize=int8 needs a layer with supports_int8 = True, and {model.name} has none. "
            "Use --quantize=dynamic or float16."
        )

    def call_marked(signature: Signature, inputs: Tensors) -> Tensors:
        with _patch_calls_with_scope(layers):
            return signature.call_inline(**inputs)

    return {
        name: Signature(
            partial(call_marked, signature), signature.get_input_shapes, signature.batch_input
        )
        for name, signature in signatures.items()
    }


def list_float_tensors(content: bytes) -> list[str]:
    """Lists the tensors that must not be quantized.

    Args:
        content: A TFLite file that was converted from the result of `mark_int8_layers`.

    Returns:
        The sorted names of the tensors that no opted-in layer computes.
    """
    graphs = unpack_model(content).subgraphs
    names = {tensor.name.decode() for graph in graphs for tensor in graph.tensors}
    return sorted(name for name in names if _INT8_SCOPE not in name)


def _find_int8_layers(layer: keras.Layer) -> set[keras.Layer]:
    if getattr(layer, "supports_int8", False):
        return {layer}
    return {found for sublayer in list_sublayers(layer) for found in _find_int8_layers(sublayer)}


@contextmanager
def _patch_calls_with_scope(layers: set[keras.Layer]) -> Iterator[None]:
    """Within the block, an instance attribute shadows each layer's `call` with a scoped one."""
    for layer in layers:
        vars(layer)["call"] = _wrap_in_scope(layer.call)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["call"]


def _wrap_in_scope(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call_in_scope(*args: Any, **kwargs: Any) -> Any:
        with tf.name_scope(_INT8_SCOPE):
            return function(*args, **kwargs)

    return call_in_scope
