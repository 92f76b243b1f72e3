"""Weight-only int8 quantization of a TFLite file. The converter's modes also round activations."""

import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfsgen.export.flatbuffer import pack_model, unpack_model

# Smaller kernels belong to early layers, where rounding causes the largest error.
_MIN_KERNEL_ELEMENTS = 2**15
_OPERATORS_WITH_KERNEL = (schema.BuiltinOperator.CONV_2D, schema.BuiltinOperator.FULLY_CONNECTED)
_KERNEL_INPUT = 1
_PER_CHANNEL_DEQUANTIZE_VERSION = 5
_EMPTY_BUFFER = 0  # By convention, the buffer of every tensor that is computed at run time.
_INT8_MAX = 127
_MIN_KERNEL_RANGE = 1e-12  # Prevents a scale of zero.


def quantize_weights(content: bytes) -> bytes:
    """Stores the large kernels in int8, with one scale for each output channel.

    The runtime dequantizes them when it loads the file, and computes in float32.

    Args:
        content: A float32 TFLite file with one subgraph.

    Returns:
        The quantized file.
    """
    model = unpack_model(content)
    dequantize = schema.BuiltinOperator.DEQUANTIZE
    opcode_index = len(model.operatorCodes)
    model.operatorCodes.append(
        schema.OperatorCodeT(dequantize, None, _PER_CHANNEL_DEQUANTIZE_VERSION, dequantize)
    )
    graph, dequantize_operators = model.subgraphs[0], []
    for operator in graph.operators:
        if model.operatorCodes[operator.opcodeIndex].builtinCode not in _OPERATORS_WITH_KERNEL:
            continue
        kernel_index = operator.inputs[_KERNEL_INPUT]
        kernel = graph.tensors[kernel_index]
        data = model.buffers[kernel.buffer].data
        is_constant = data is not None
        is_large = is_constant and len(data) >= np.float32().itemsize * _MIN_KERNEL_ELEMENTS
        has_own_buffer = sum(tensor.buffer == kernel.buffer for tensor in graph.tensors) == 1
        if is_large and has_own_buffer:
            quantized_index = len(graph.tensors)
            graph.tensors.append(_quantize_kernel(model, kernel))
            dequantize_operators.append(
                schema.OperatorT(opcode_index, [quantized_index], [kernel_index])
            )
    graph.operators = dequantize_operators + graph.operators
    return pack_model(model)


def _quantize_kernel(model: Any, kernel: Any) -> Any:
    """Returns an int8 tensor that takes over the buffer of `kernel`, which is then computed."""
    buffer = model.buffers[kernel.buffer]
    values = np.frombuffer(buffer.data, np.float32).reshape(kernel.shape[0], -1)
    scales = np.maximum(np.abs(values).max(1), _MIN_KERNEL_RANGE) / _INT8_MAX
    buffer.data = np.rint(values / scales[:, None]).astype(np.int8).view(np.uint8).ravel()
    quantized = copy.copy(kernel)
    quantized.name, quantized.type = kernel.name + b"_int8", schema.TensorType.INT8
    quantized.quantization = schema.QuantizationParametersT(
        scale=scales, zeroPoint=[0] * len(scales)
    )
    kernel.buffer = _EMPTY_BUFFER
    return quantized
