"""Rewrites two patterns that the TFLite converter emits and LiteRT's GPU delegate rejects."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfsgen.export.flatbuffer import pack_model, unpack_model

_OPERATORS, _TYPES = schema.BuiltinOperator, schema.TensorType


def rewrite_for_gpu_delegate(content: bytes) -> bytes:
    """Replaces uint8 casts, and broadcasts between tensors of different ranks.

    Args:
        content: A TFLite file with static shapes.

    Returns:
        A file that computes the same outputs.
    """
    model = unpack_model(content)
    for graph in model.subgraphs:
        operators = []
        for operator in graph.operators:
            builtin_code = model.operatorCodes[operator.opcodeIndex].builtinCode
            if builtin_code == _OPERATORS.CAST:
                _replace_uint8_cast(model, graph, operator)
            if builtin_code in (_OPERATORS.ADD, _OPERATORS.MUL):
                operators += _match_input_ranks(model, graph, operator)
            operators.append(operator)
        graph.operators = operators
    return pack_model(model)


def _get_opcode_index(model: Any, builtin_code: int) -> int:
    """Adds the operator to the model's table if it is missing."""
    for index, code in enumerate(model.operatorCodes):
        if code.builtinCode == builtin_code:
            return index
    model.operatorCodes.append(schema.OperatorCodeT(builtin_code, None, 1, builtin_code))
    return len(model.operatorCodes) - 1


def _replace_uint8_cast(model: Any, graph: Any, cast: Any) -> None:
    """For integer values, (de)quantization with a scale of 1 is equivalent to the cast."""
    source, target = graph.tensors[cast.inputs[0]], graph.tensors[cast.outputs[0]]
    if (source.type, target.type) == (_TYPES.UINT8, _TYPES.FLOAT32):
        uint8_tensor, builtin_code = source, _OPERATORS.DEQUANTIZE
    elif (source.type, target.type) == (_TYPES.FLOAT32, _TYPES.UINT8):
        uint8_tensor, builtin_code = target, _OPERATORS.QUANTIZE
    else:
        return
    uint8_tensor.quantization = schema.QuantizationParametersT(scale=[1.0], zeroPoint=[0])
    cast.opcodeIndex = _get_opcode_index(model, builtin_code)
    cast.builtinOptions, cast.builtinOptionsType = None, schema.BuiltinOptions.NONE


def _match_input_ranks(model: Any, graph: Any, operator: Any) -> list[Any]:
    """Gives the lower-rank input leading axes of length 1. Scalars and vectors need none.

    Returns:
        The reshape that must precede `operator`, or an empty list.
    """
    ranks = [np.size(graph.tensors[index].shape) for index in operator.inputs]
    if min(ranks) < 2 or ranks[0] == ranks[1]:
        return []
    position = ranks.index(min(ranks))
    source_index, reshaped_index = operator.inputs[position], len(graph.tensors)
    source = graph.tensors[source_index]
    shape = [1] * (max(ranks) - min(ranks)) + list(map(int, source.shape))
    graph.tensors.append(
        schema.TensorT(
            shape, source.type, 0, source.name + b"/raised", source.quantization, hasRank=True
        )
    )
    operator.inputs = list(operator.inputs)
    operator.inputs[position] = reshaped_index
    reshape = schema.OperatorT(
        _get_opcode_index(model, _OPERATORS.RESHAPE),
        [source_index],
        [reshaped_index],
        schema.BuiltinOptions.ReshapeOptions,
        schema.ReshapeOptionsT(shape),
    )
    return [reshape]
