"""The private names of TensorFlow, Keras and tf2onnx that layers/private.py alone uses."""

import ast
import inspect
from pathlib import Path

import keras
import tensorflow as tf

import tfsgen

SOURCE = Path(tfsgen.__file__).parent


def test_each_private_name_still_exists():
    from tensorflow.lite.python import convert as lite
    from tf2onnx import convert, optimizer, tf_loader, tfonnx

    adam, variable = keras.optimizers.Adam(), keras.Variable([1.0])
    adam.build([variable])
    assert adam._get_variable_index(variable) == 0
    assert len(adam._momentums) == len(adam._velocities) == 1
    assert len(inspect.signature(adam._backend_update_step).parameters) == 3
    assert not keras.optimizers.Muon()._should_use_adamw(keras.Variable([[1.0]]))
    assert tf.lite.TFLiteConverter([])._experimental_calibrate_only is False
    assert "denylisted_nodes" in inspect.signature(lite.mlir_quantize).parameters
    assert "catch_errors" in inspect.signature(optimizer.optimize_graph).parameters
    assert "tensors_to_rename" in inspect.signature(tfonnx.process_tf_graph).parameters
    assert callable(convert.tensor_names_from_structed) and callable(tf_loader.from_function)


def test_no_other_module_uses_a_private_name():
    """A private attribute must be one that the package sets itself, or a named tuple's."""
    nodes = [
        node
        for file in SOURCE.rglob("*.py")
        if file.name != "private.py"
        for node in ast.walk(ast.parse(file.read_text()))
    ]
    attributes = [x for x in nodes if isinstance(x, ast.Attribute)]
    defined_names = {x.attr for x in attributes if isinstance(x.ctx, ast.Store)}
    defined_names |= {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    defined_names |= {
        x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)
    }
    private = {x.attr for x in attributes if x.attr.startswith("_") and not x.attr.endswith("__")}
    assert private - defined_names <= {"_asdict", "_fields", "_replace"}
    modules = {x.module for x in nodes if isinstance(x, ast.ImportFrom)}
    assert not [x for x in modules if ".python" in x or ".src" in x or x.startswith("tf2onnx")]
