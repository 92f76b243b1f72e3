"""The ops that LiteRT's GPU delegate supports, according to its gpu_compatibility.cc."""

from ai_edge_litert import schema_py_generated as schema

SUPPORTED_OPS = [
    "ABS",
    "ADD",
    "AVERAGE_POOL_2D",
    "BATCH_MATMUL",
    "CAST",
    "CEIL",
    "CONCATENATION",
    "CONV_2D",
    "COS",
    "CUMSUM",
    "DEPTHWISE_CONV_2D",
    "DEPTH_TO_SPACE",
    "DEQUANTIZE",
    "DIV",
    "ELU",
    "EQUAL",
    "EXP",
    "FLOOR",
    "FULLY_CONNECTED",
    "GATHER",
    "GELU",
    "GREATER",
    "GREATER_EQUAL",
    "HARD_SWISH",
    "LEAKY_RELU",
    "LESS",
    "LESS_EQUAL",
    "LOG",
    "LOGISTIC",
    "MAXIMUM",
    "MAX_POOL_2D",
    "MEAN",
    "MINIMUM",
    "MIRROR_PAD",
    "MUL",
    "NEG",
    "NOT_EQUAL",
    "PACK",
    "PAD",
    "PADV2",
    "POW",
    "PRELU",
    "QUANTIZE",
    "REDUCE_MAX",
    "REDUCE_MIN",
    "RELU",
    "RELU6",
    "RELU_N1_TO_1",
    "RESHAPE",
    "RESIZE_BILINEAR",
    "RESIZE_NEAREST_NEIGHBOR",
    "REVERSE_V2",
    "RSQRT",
    "SELECT",
    "SELECT_V2",
    "SIGN",
    "SIN",
    "SLICE",
    "SOFTMAX",
    "SPLIT",
    "SPLIT_V",
    "SQRT",
    "SQUARE",
    "SQUARED_DIFFERENCE",
    "STRIDED_SLICE",
    "SUB",
    "SUM",
    "TANH",
    "TILE",
    "TRANSPOSE",
]
OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
TYPE_NAMES = {code: name for name, code in vars(schema.TensorType).items() if name.isupper()}
SUPPORTED_CASTS = [{"FLOAT32", "INT32"}, {"FLOAT32", "BOOL"}]
MAX_RANK = 4


def list_unsupported_ops(content, signature):
    """Returns one line for each op of `signature` that would stay on the CPU."""
    model = schema.ModelT.InitFromPackedBuf(content)
    (subgraph_index,) = (
        x.subgraphIndex for x in model.signatureDefs if x.signatureKey.decode() == signature
    )
    graph, lines = model.subgraphs[subgraph_index], []
    for op in graph.operators:
        code = model.operatorCodes[op.opcodeIndex]
        name = OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
        inputs, outputs = (
            [graph.tensors[index] for index in indices if index >= 0]
            for indices in (op.inputs, op.outputs)
        )
        if not is_supported(name, op.builtinOptions, inputs, outputs):
            lines.append(f"{name} {[get_shape(tensor) for tensor in inputs + outputs]}")
    return lines


def get_shape(tensor):
    return [] if tensor.shape is None else list(map(int, tensor.shape))


def is_supported(name, options, inputs, outputs):
    ranks = [len(get_shape(tensor)) for tensor in inputs]
    if name not in SUPPORTED_OPS or max(len(get_shape(x)) for x in inputs + outputs) > MAX_RANK:
        return False
    if name == "CAST":
        return {TYPE_NAMES[tensor.type] for tensor in inputs + outputs} in SUPPORTED_CASTS
    if name == "GATHER":
        return ranks[1] == 1 and TYPE_NAMES[inputs[0].type] != "INT32"
    if name in ("SLICE", "STRIDED_SLICE", "PAD", "PADV2", "MIRROR_PAD"):
        masks = (getattr(options, x, 0) for x in ("ellipsisMask", "newAxisMask", "shrinkAxisMask"))
        return ranks[0] >= 3 and not any(masks)
    if name in ("ADD", "MUL") and min(ranks) > 1 and ranks[0] != ranks[1]:
        return False
    return name == "RESHAPE" or all(TYPE_NAMES[tensor.type] != "INT32" for tensor in outputs)
