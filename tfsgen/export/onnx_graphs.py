"""ONNX graphs that refer to their weights by name, so that all signatures use one copy."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf

from tfsgen.export.parity import check_parity, iter_synthetic_cases
from tfsgen.inference.engines import ONNX_WEIGHTS_FILE, OnnxEngine
from tfsgen.inference.loading import build_model, create_keras_engine
from tfsgen.layers.private import to_onnx
from tfsgen.layers.signature import Signature, Tensors
from tfsgen.models.config import Config
from tfsgen.models.spec import SignatureSizes
from tfsgen.serialization.model_directory import Graphs, ModelDirectory
from tfsgen.utils.arrays import compute_weights_id

_ALIGNMENT_BYTES = 64  # Of each tensor in the weights file.


def add_graphs(directory: ModelDirectory, converted: Callable[[], Graphs] | None = None) -> None:
    """Adds the graphs for inference without TensorFlow to a stored model, unless it has them.

    Args:
        directory: The stored model.
        converted: Returns the result of `convert_inference_graphs` on the model's config, if
            another process
            computes it. By default the graphs are converted here.

    Raises:
        ParityError: If the graphs differ from Keras. Nothing is written then.
    """
    config, weights = directory.read_info().config, directory.read_weights()
    if directory.read_graphs(weights):
        return
    model = build_model(config, weights, directory.weights_file)
    reference = create_keras_engine(model)
    graphs = converted() if converted else _convert_inference_graphs(model, reference.signatures)
    cases = iter_synthetic_cases(model, reference, SignatureSizes())
    converted_cases = (case for case in cases if case.signature in graphs.contents)
    check_parity(OnnxEngine(graphs, weights, None), converted_cases, "onnx")
    directory.write_graphs(graphs, weights)


def convert_inference_graphs(config: Config) -> Graphs:
    """Converts the inference graphs. They contain no weights, so training need not have finished.

    Args:
        config: The model's config. The model is built on the CPU, and GPUs are hidden.

    Returns:
        One graph for each of the architecture's inference signatures.
    """
    tf.config.set_visible_devices([], "GPU")
    model = config.model_class(config)
    return _convert_inference_graphs(model, model.create_signatures(SignatureSizes()))


def _convert_inference_graphs(model: Any, signatures: Mapping[str, Signature]) -> Graphs:
    contents, weight_names = {}, {}
    for name in model.config.spec.inference_signatures:
        graph = _convert_without_weights(signatures[name], model.get_named_weights(), name)
        contents[name] = graph.SerializeToString()
        weight_names[name] = [tensor.name for tensor in _list_external_tensors(graph)]
    return Graphs(contents, weight_names)


def write_onnx(model: Any, signatures: Mapping[str, Signature], directory: Path) -> None:
    """Writes SIGNATURE.onnx for each signature, and one file of external weights for all of them.

    Args:
        model: The Keras model.
        signatures: Its signatures, by name.
        directory: An empty directory.
    """
    variables, offsets = model.get_named_weights(), {}
    weights_id = compute_weights_id({name: weight.numpy() for name, weight in variables.items()})
    with (directory / ONNX_WEIGHTS_FILE).open("wb") as stream:
        for name, signature in signatures.items():
            graph = _convert_without_weights(signature, variables, name)
            for tensor in _list_external_tensors(graph):
                content = np.asarray(variables[tensor.name].numpy(), "<f4").tobytes()
                if tensor.name not in offsets:
                    offsets[tensor.name] = stream.tell()
                    padding = bytes(-len(content) % _ALIGNMENT_BYTES)
                    stream.write(content + padding)
                tensor.external_data.add(key="offset", value=str(offsets[tensor.name]))
                tensor.external_data.add(key="length", value=str(len(content)))
            graph.metadata_props.add(key="weights_id", value=weights_id)
            (directory / f"{name}.onnx").write_bytes(graph.SerializeToString())


def convert_with_weights(signature: Signature, variables: Mapping[str, Any], name: str) -> Any:
    """Converts one signature to a self-contained graph.

    Args:
        signature: The function to convert.
        variables: The model's variables, by name.
        name: The graph's name.

    Returns:
        An `onnx.ModelProto` that contains the weights that it uses.
    """
    graph = _convert_without_weights(signature, variables, name)
    for tensor in _list_external_tensors(graph):
        values = np.asarray(variables[tensor.name].numpy(), np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return graph


def _list_external_tensors(model: Any) -> list[Any]:
    initializers = model.graph.initializer
    return [tensor for tensor in initializers if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _convert_without_weights(signature: Signature, variables: Mapping[str, Any], name: str) -> Any:
    """Returns an `onnx.ModelProto` whose weights are external tensors without offsets.

    The weights are traced as inputs, so that the converter cannot fold them into new constants.
    """
    # A weight's name has slashes, and is no valid input name.
    weight_names = {f"weight{index}": weight_name for index, weight_name in enumerate(variables)}

    def call_with_weights(inputs: Tensors) -> Tensors:
        values = [(variables[weight_names[alias]], inputs[alias]) for alias in weight_names]
        with keras.StatelessScope(values):
            return signature.call_inline(
                **{spec.name: inputs[spec.name] for spec in signature.specs}
            )

    input_shapes = dict(signature.get_input_shapes())
    for alias, weight_name in weight_names.items():
        input_shapes[alias] = list(variables[weight_name].shape), tf.float32
    model = to_onnx(Signature(call_with_weights, lambda: input_shapes).traced, name)

    graph, used_names = model.graph, set()
    for node in graph.node:
        node.input[:] = [weight_names.get(input_name, input_name) for input_name in node.input]
        used_names.update(node.input)
    data_inputs = [value for value in graph.input if value.name not in weight_names]
    del graph.input[:], graph.value_info[:]
    graph.input.extend(data_inputs)
    for weight_name in sorted(used_names & variables.keys()):
        tensor = graph.initializer.add(name=weight_name, dims=variables[weight_name].shape)
        tensor.data_type, tensor.data_location = onnx.TensorProto.FLOAT, onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=ONNX_WEIGHTS_FILE)
    return model
