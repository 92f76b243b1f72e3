"""Every use of a private name of TensorFlow, Keras or tf2onnx.

tests/test_private_names.py fails when a release moves one, or when another module uses one.
"""

from typing import Any

import keras
import tensorflow as tf


class AdamWithAccessors(keras.optimizers.Adam):
    """Keras' Adam, with access to its moments and a hook that runs once for each update."""

    def adjust_step_size(self, step_size: Any) -> Any:
        """Maps the learning rate to what `update_step` receives for every variable."""
        return step_size

    def get_moments(self, variable: Any) -> tuple[Any, Any]:
        """Returns the first and second moment variables of a trained variable."""
        index = self._get_variable_index(variable)
        return self._momentums[index], self._velocities[index]

    def _backend_update_step(self, gradients: Any, variables: Any, step_size: Any) -> None:
        super()._backend_update_step(gradients, variables, self.adjust_step_size(step_size))


class MuonWithoutAdam(keras.optimizers.Muon):
    """Keras' Muon for every variable. Keras would give those of rank 4 to AdamW."""

    def _should_use_adamw(self, variable: Any) -> bool:
        return False


# The two steps of tf.lite.experimental.QuantizationDebugger, which handles only one signature.
def calibrate_tflite_model(converter: Any) -> bytes:
    """Converts a model and records its activations' ranges, without quantizing it.

    Args:
        converter: A `tf.lite.TFLiteConverter` with a representative dataset.

    Returns:
        A float TFLite model with calibration data.
    """
    converter._experimental_calibrate_only = True
    return bytes(converter.convert())


def quantize_tflite_model(calibrated_model: bytes, float_tensor_names: list[str]) -> bytes:
    """Quantizes a calibrated TFLite model to int8.

    Args:
        calibrated_model: The model with calibration data.
        float_tensor_names: The output tensors of the ops that stay in floating point.

    Returns:
        The quantized TFLite model.
    """
    from tensorflow.lite.python.convert import mlir_quantize

    return bytes(mlir_quantize(calibrated_model, denylisted_nodes=float_tensor_names))


def to_onnx(function: Any, name: str, opset: int = 17) -> Any:
    """Runs the steps of `tf2onnx.convert.from_function`, without its optimizer's backup copies.

    Those copy every weight before each pass, which takes minutes. The parity check covers them.

    Args:
        function: A concrete function with named inputs and outputs.
        name: The ONNX graph's name.
        opset: The ONNX operator set's version.

    Returns:
        An `onnx.ModelProto`, with the function's variables as constants.
    """
    from tf2onnx import convert, optimizer, tf_loader, tfonnx

    inputs = [tensor.name for tensor in function.inputs if tensor.dtype != tf.resource]
    outputs = [tensor.name for tensor in function.outputs]
    frozen_graph = tf_loader.from_function(function, inputs, outputs)
    with tf.Graph().as_default() as tf_graph:
        tf.import_graph_def(frozen_graph, name="")
        graph = tfonnx.process_tf_graph(
            tf_graph,
            opset=opset,
            input_names=inputs,
            output_names=outputs,
            tensors_to_rename=convert.tensor_names_from_structed(function, inputs, outputs),
        )
    # The reshape pass gives wrong shapes where an image's height and width are unknown.
    passes = {k: x for k, x in optimizer._get_optimizers().items() if k != "reshape_optimizer"}
    return optimizer.optimize_graph(graph, False, passes).make_model(name)
